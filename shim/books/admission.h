// The one way to take memory: reserve, call the driver with no lock held, then settle or roll back.
#pragma once

#include "shim/books/cards.h"
#include "shim/books/meter.h"

namespace gpuguard {

// How much the card's count will rise. Only the driver knows for sure, and only afterwards.
template <class Least>
struct Cost {
  Bytes expected;
  Least least;  // a function, called only near the limit
};
template <class Least>
Cost(Bytes, Least) -> Cost<Least>;

inline auto cost_between(Bytes least, Bytes expected) {
  return Cost{expected, [least] { return least; }};
}

class Reservation {
 public:
  // The estimate's two parts run under the lock. Near the limit, a call that may cost less than expected gets
  // what is left.
  Reservation(Card& card, auto estimate) : card_(card) {
    const Locked locked(lock_);
    const auto cost = estimate();
    size_ = card.budget.limit() == kUnlimited ? 0 : cost.expected;
    is_granted_ = card.budget.try_reserve(size_);
    if (!is_granted_) [[unlikely]] {
      size_ = std::max<Bytes>(cost.least(), std::min(card.budget.remaining(), cost.expected));
      is_granted_ = card.budget.try_reserve(size_);
    }
    if (is_granted_) ++card.reservations_made;
  }
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;
  ~Reservation() {
    if (!is_granted_) return;
    const Locked locked(lock_);
    card_.budget.cancel(size_);
    ++card_.reservations_ended;
  }

  explicit operator bool() const { return is_granted_; }

  // Needs the lock.
  [[nodiscard]] bool try_settle(Kind kind, Bytes cost) {
    if (!card_.budget.try_settle(size_, kind, cost)) return false;
    is_granted_ = false;
    ++card_.reservations_ended;
    return true;
  }

 private:
  Lock& lock_ = books().lock;
  Card& card_;
  Bytes size_ = 0;
  bool is_granted_ = false;
};

// Tells the meter that the card may be ahead of the books.
class ReleaseUnderWay {
 public:
  ReleaseUnderWay() { ++count_; }
  ReleaseUnderWay(const ReleaseUnderWay&) = delete;
  ReleaseUnderWay& operator=(const ReleaseUnderWay&) = delete;
  ~ReleaseUnderWay() { --count_; }

 private:
  std::atomic<int>& count_ = books().releases_under_way;
};

// Logs the refusal. Only this code makes frameworks drop their caches and try again.
CUresult refuse(Card& card, Bytes requested);

// `take` calls the driver. `settle` enters the result in the books, or returns false if it cost more than
// fits. `undo` then gives it back.
CUresult admit(Card& card, const Bytes& requested, auto estimate, auto take, auto settle, auto undo) {
  measure_if_due(card);
  for (bool has_made_room = false;; has_made_room = true) {
    if (Reservation reservation{card, estimate}) [[likely]] {
      if (const CUresult result = take(); result != CUDA_SUCCESS) return result;
      try {
        if (settle(reservation)) [[likely]]
          return CUDA_SUCCESS;
      } catch (const std::exception&) {  // With no host memory to record it in, it must not be kept.
        undo();
        throw;
      }
      undo();
    }
    // Searches for a workspace ask for such sizes, and should not cost the program its pools.
    if (has_made_room || requested > card.budget.limit()) return refuse(card, requested);
    make_room(card);
  }
}

}  // namespace gpuguard
