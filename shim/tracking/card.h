// One card, and what this process may spend on it.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "policy/base/spin_lock.h"
#include "policy/memory/budget.h"
#include "shim/events/events.h"

namespace gpuguard {

class Card {
 public:
  // `share` is null for a card whose memory is not counted.
  Card(CardFacts found, std::size_t position, const Settings& settings, std::unique_ptr<ledger::Share> share,
       const Locked& locked)
      : facts(std::move(found)),
        slot(position),
        is_measured(share != nullptr),
        first_view_(View::of(settings, share ? share->limit() : kUnlimited, facts.total)),
        share_(std::move(share)),
        // CUDA cannot start on a bad setting, but should a program get past that, it gets nothing.
        budget_(settings.errors.empty() ? kUnlimited : 0),
        published_(budget_[locked].published()) {
    if (is_measured) budget(locked).share_through(*share_[locked]);
  }

  [[nodiscard]] int ordinal() const { return facts.name.ordinal; }
  // The smallest in the chain, as the budget last read it.
  [[nodiscard]] Bytes limit() const { return published_.limit.load(std::memory_order_relaxed); }
  [[nodiscard]] bool has_spare_block() const {
    return published_.has_spare_block.load(std::memory_order_relaxed);
  }
  [[nodiscard]] View view() const {
    return {limit(), std::min(first_view_.headroom, first_view_.limit == limit() ? kUnlimited : limit() / 2)};
  }

  Budget& budget(const Locked& locked) { return budget_[locked]; }
  // Only for a card that is measured.
  ledger::Share& share(const Locked& locked) { return *share_[locked]; }

  // Even an empty reservation stands for a call that may change the card.
  struct Reservations {
    std::uint64_t made = 0;
    std::uint64_t ended = 0;
  };
  Reservations& reservations(const Locked& locked) { return reservations_[locked]; }

  [[nodiscard]] bool is_measurement_due(std::int64_t now_ms) const {
    return now_ms >= next_measurement_ms_.load(std::memory_order_relaxed);
  }
  void measure_at(std::int64_t time_ms) { next_measurement_ms_ = time_ms; }
  // Has the next hook measure before it admits or reports anything.
  void measure_soon() { measure_at(0); }

  const CardFacts facts;
  const std::size_t slot;  // Cards are numbered in the order in which they were met.
  const bool is_measured;

 private:
  const View first_view_;
  UnderLock<std::unique_ptr<ledger::Share>> share_;
  UnderLock<Budget> budget_;
  UnderLock<Reservations> reservations_;
  const Budget::Published& published_;
  std::atomic<std::int64_t> next_measurement_ms_ = 0;
};

// What an allocation's life is tied to: a context or a pool.
struct Owner {
  Card* card;
};

// A tracker's own state for each card. Each is made at first use, and never moves.
template <class State>
class PerCard {
 public:
  State& operator[](const Card& card) {
    if (card.slot >= states_.size()) [[unlikely]]
      grow_to(card.slot);
    return *states_[card.slot];
  }

 private:
  [[gnu::noinline]] void grow_to(std::size_t slot) {
    while (states_.size() <= slot) states_.push_back(std::make_unique<State>());
  }

  std::vector<std::unique_ptr<State>> states_;
};

}  // namespace gpuguard
