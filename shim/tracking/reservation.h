// Memory that is set aside while the driver is asked for it.
#pragma once

#include "shim/tracking/card.h"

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

// Unless it is settled, it is cancelled when it dies.
class Reservation {
 public:
  // `estimate` takes the lock and gives a Cost. Near the limit, a call that may cost less than expected gets
  // what is left.
  Reservation(SpinLock& lock, Card& card, auto estimate) : lock_(lock), card_(card) {
    const Locked locked(lock_);
    Budget& budget = card.budget(locked);
    const auto cost = estimate(locked);
    size_ = budget.limit() == kUnlimited ? 0 : cost.expected;
    is_granted_ = budget.try_reserve(size_);
    if (!is_granted_) [[unlikely]] {
      size_ = std::max<Bytes>(cost.least(), std::min(budget.remaining(), cost.expected));
      is_granted_ = budget.try_reserve(size_);
    }
    if (is_granted_) ++card.reservations(locked).made;
  }
  // For a call that the card's spare block covers. It takes no lock, and sets nothing aside.
  Reservation(SpinLock& lock, Card& card) : lock_(lock), card_(card) {}
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;
  ~Reservation() {
    if (!is_granted_) return;
    const Locked locked(lock_);
    card_.budget(locked).cancel(size_);
    ++card_.reservations(locked).ended;
  }

  explicit operator bool() const { return is_granted_; }

  [[nodiscard]] bool try_settle(Kind kind, Bytes cost, const Locked& locked) {
    if (!card_.budget(locked).try_settle(size_, kind, cost)) return false;
    if (!std::exchange(is_granted_, false)) ++card_.reservations(locked).made;
    ++card_.reservations(locked).ended;
    return true;
  }

 private:
  SpinLock& lock_;
  Card& card_;
  Bytes size_ = 0;
  bool is_granted_ = false;
};

}  // namespace gpuguard
