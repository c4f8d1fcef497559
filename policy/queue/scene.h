#pragma once

#include "policy/queue/gauge.h"

namespace gpuguard::queue {

// The driver frees a dead process's memory a little after it has gone, and a new context is on the card a
// little before it is counted. For that long, what looks like an outsider may be none.
inline constexpr std::uint64_t kSettlingNs = kSecondNs;

// The queue as one waiter saw it.
struct Scene {
  [[nodiscard]] const Waiting& own() const { return picture.line[place]; }
  [[nodiscard]] const Turn& turn() const { return turns[place]; }
  // For one of its own options.
  [[nodiscard]] const CardState& state_of(Key card) const {
    return *std::ranges::find(cards, card, &CardState::card);
  }

  Picture picture;
  std::vector<CardState> cards;
  std::vector<Turn> turns;
  std::size_t place = 0;
};

}  // namespace gpuguard::queue
