// What one card's limit has been spent on. Not synchronised: the caller holds a lock.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <string_view>

#include "policy/bytes.h"

namespace gpuguard {

enum class Kind : std::uint8_t {
  linear,
  managed,
  paged,
  array,
  pool,
  managed_pool,
  mapped,
  graph,
  pinned,
  implicit
};

inline constexpr std::array<std::string_view, 10> kKindNames{
    "allocations",   "managed",        "paged arenas", "arrays",      "pools",
    "managed pools", "virtual memory", "graphs",       "pinned host", "contexts and code"};

class Budget {
 public:
  explicit Budget(Bytes limit) : limit_(limit) {}

  [[nodiscard]] Bytes limit() const { return limit_; }
  [[nodiscard]] Bytes held(Kind kind) const { return by_kind_[static_cast<std::size_t>(kind)]; }
  // Set aside for driver calls that are under way.
  [[nodiscard]] Bytes in_transit() const { return in_transit_; }
  [[nodiscard]] Bytes used() const { return held_ + in_transit_; }
  [[nodiscard]] Bytes remaining() const { return minus(limit_, used()); }
  [[nodiscard]] bool is_overdrawn() const { return used() > limit_; }
  // Everything ever reserved or charged. Two readings bound what was taken between them.
  [[nodiscard]] Bytes turnover() const { return turnover_; }
  // Safe to read without the lock.
  [[nodiscard]] Bytes peak() const { return peak_.load(std::memory_order_relaxed); }

  [[nodiscard]] bool try_reserve(Bytes size) {
    if (size > remaining()) return false;
    in_transit_ += size;
    turnover_ += size;
    return true;
  }

  void cancel(Bytes reserved) { in_transit_ -= reserved; }

  // Turns a reservation into a charge, unless the charge is larger and the difference does not fit.
  [[nodiscard]] bool try_settle(Bytes reserved, Kind kind, Bytes size) {
    if (minus(size, reserved) > remaining()) return false;
    cancel(reserved);
    turnover_ -= std::min(reserved, size);
    charge(kind, size);
    return true;
  }

  // For memory that is already taken, so it may pass the limit.
  void charge(Kind kind, Bytes size) {
    by_kind_[static_cast<std::size_t>(kind)] += size;
    held_ += size;
    turnover_ += size;
    if (held_ > peak()) peak_.store(held_, std::memory_order_relaxed);
  }

  void refund(Kind kind, Bytes size) {
    by_kind_[static_cast<std::size_t>(kind)] -= size;
    held_ -= size;
  }

  // Turns a charge back into a reservation, to be cancelled once the driver has freed the memory.
  void unsettle(Kind kind, Bytes size) {
    refund(kind, size);
    in_transit_ += size;
  }

  // Replaces a charge of `before` by one of `now`.
  void correct(Kind kind, Bytes before, Bytes now) {
    refund(kind, minus(before, now));
    charge(kind, minus(now, before));
  }

 private:
  Bytes limit_;
  Bytes held_ = 0;
  Bytes in_transit_ = 0;
  Bytes turnover_ = 0;
  std::atomic<Bytes> peak_ = 0;
  std::array<Bytes, kKindNames.size()> by_kind_{};
};

}  // namespace gpuguard
