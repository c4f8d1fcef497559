// Memory that no allocation call asks for: contexts, loaded code and kernels' local memory.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "policy/base/bytes.h"

namespace gpuguard {

struct ProcessUse {
  unsigned pid = 0;
  Bytes used = 0;
};

struct Range {
  Bytes least = 0;
  Bytes most = kUnlimited;
};

// Finds this process in a card's process list, whose pids may belong to another namespace.
// Several processes may appear at once, so it keeps every candidate until the figures rule one out.
class OwnEntry {
 public:
  // Takes the lists from before and after this process made its first context.
  void identify(std::span<const ProcessUse> before, std::span<const ProcessUse> after, unsigned own_pid);

  // Drops the candidates that have gone or that show less than this process surely holds.
  // Returns the range of the rest, which is unbounded if none is left.
  Range narrow(std::span<const ProcessUse> now, Bytes surely_held);

  [[nodiscard]] bool is_lost() const { return candidates_.empty(); }
  [[nodiscard]] bool is_known() const { return candidates_.size() == 1; }

 private:
  std::vector<unsigned> candidates_;
  unsigned own_pid_ = 0;
};

inline constexpr Bytes kLargestContext = kGiB;  // with eager loading

// What to expect of a context on a card where none has been measured.
Bytes guess_context(Bytes resident_threads, bool loads_eagerly);

// The estimates below come from the card's free memory, which neighbours change too. So each is bounded.

// `drop` is the fall in free memory across the creation, where one was seen.
// `unexplained_use` is what the card has in use afterwards, beyond what this job is known to hold.
Bytes estimate_context(std::optional<Bytes> drop, Bytes unexplained_use, Bytes card_total);

// What a context's code costs after a load that lowered free memory by `drop`.
Bytes estimate_code(Bytes code_before, Bytes drop);

// What its streams and lazily loaded kernels cost, after a while in which the card's use changed by `change`.
Bytes estimate_deferred(Bytes deferred_before, std::int64_t change, bool is_integrated);

}  // namespace gpuguard
