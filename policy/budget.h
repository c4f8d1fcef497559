// What one card's limit has been spent on. Not synchronised: the caller holds a lock.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <string_view>

#include "policy/bytes.h"
#include "policy/ledger/share.h"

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

  // From now on the limit is the job's, and its other processes spend it too.
  void share_through(ledger::Share& job) { share_ = &job; }
  // And all of this user's jobs spend the site's, which nothing raises.
  void stay_under(ledger::Share& site, Bytes ceiling) {
    site_ = &site;
    ceiling_ = ceiling;
  }

  // These two are safe to read without the lock.
  [[nodiscard]] Bytes limit() const { return limit_.load(std::memory_order_relaxed); }
  [[nodiscard]] Bytes peak() const { return peak_.load(std::memory_order_relaxed); }

  [[nodiscard]] Bytes held(Kind kind) const { return by_kind_[static_cast<std::size_t>(kind)]; }
  // The charges that NVML's figure for a process includes, implicit memory aside.
  [[nodiscard]] Bytes resident() const {
    return held(Kind::linear) + held(Kind::array) + held(Kind::pool) + held(Kind::mapped) + held(Kind::graph);
  }
  // Set aside for driver calls that are under way.
  [[nodiscard]] Bytes in_transit() const { return in_transit_; }
  [[nodiscard]] Bytes used() const { return held_ + in_transit_; }
  // Everything ever reserved or charged. Two readings bound what was taken between them.
  [[nodiscard]] Bytes turnover() const { return turnover_; }

  // These four look at the job's ledger.
  void follow_limit() {
    if (share_ == nullptr) return;
    job_limit_ = share_->limit();
    if (site_ != nullptr) site_->limit();
    limit_.store(std::min(job_limit_, ceiling_), std::memory_order_relaxed);
  }
  // Where the site's ceiling leaves less than the job's limit does, the difference counts as used.
  Bytes used_by_job(bool forgets_the_dead = false) {
    follow_limit();
    Bytes others = 0;
    for (auto [share, its_limit] : {std::pair(share_, job_limit_), std::pair(site_, ceiling_)}) {
      if (share == nullptr) break;
      if (forgets_the_dead) share->sweep_if_stale();
      others = std::max(others, minus(share->held_by_others(), its_limit - limit()));
    }
    return used() + others;
  }
  Bytes remaining() {
    const Bytes spent = used_by_job();
    return minus(limit(), spent);
  }
  bool is_overdrawn() {
    const Bytes spent = used_by_job();
    return spent > limit();
  }

  [[nodiscard]] bool try_reserve(Bytes size) {
    if (!try_cover(size)) return false;
    in_transit_ += size;
    turnover_ += size;
    return true;
  }

  void cancel(Bytes reserved) {
    in_transit_ -= reserved;
    publish();
  }

  // Turns a reservation into a charge, unless the charge is larger and the difference does not fit.
  [[nodiscard]] bool try_settle(Bytes reserved, Kind kind, Bytes size) {
    if (!try_cover(minus(size, reserved))) return false;
    in_transit_ -= reserved;
    turnover_ -= std::min(reserved, size);
    add(kind, size);
    // Most small allocations cost nothing. Keeping their block claimed spares the ledger two writes for each.
    publish(size == 0 ? kMostSpare : 0);
    return true;
  }

  // For memory that is already taken, so it may pass the limit.
  void charge(Kind kind, Bytes size) { correct(kind, 0, size); }
  void refund(Kind kind, Bytes size) { correct(kind, size, 0); }

  // Replaces a charge of `before` by one of `now`.
  void correct(Kind kind, Bytes before, Bytes now) {
    subtract(kind, minus(before, now));
    add(kind, minus(now, before));
    publish();
  }

  // Turns a charge back into a reservation, to be cancelled once the driver has freed the memory.
  void unsettle(Kind kind, Bytes size) {
    subtract(kind, size);
    in_transit_ += size;
  }

 private:
  static constexpr Bytes kAlwaysCheckFrom = 64 * kMiB;
  static constexpr Bytes kMostSpare = 4 * kMiB;

  bool try_cover(Bytes more) {
    const Bytes needed = plus(used(), more);
    if (more == 0 || (needed <= limit() && (share_ == nullptr || needed <= share_->held()))) return true;
    follow_limit();
    if (needed <= limit() && more >= kAlwaysCheckFrom) {
      share_->check();
      follow_limit();
    }
    if (needed > limit() || needed <= share_->held()) return needed <= limit();
    if (!share_->try_raise(needed, job_limit_)) return false;
    if (site_ == nullptr || site_->try_raise(needed, ceiling_)) return true;
    share_->set(site_->held());
    return false;
  }

  void publish(Bytes spare = 0) {
    if (share_ == nullptr || (share_->held() >= used() && share_->held() - used() <= spare)) return;
    share_->set(used());
    if (site_ != nullptr) site_->set(used());
  }

  void add(Kind kind, Bytes size) {
    by_kind_[static_cast<std::size_t>(kind)] += size;
    held_ += size;
    turnover_ += size;
    if (held_ > peak()) peak_.store(held_, std::memory_order_relaxed);
  }

  void subtract(Kind kind, Bytes size) {
    by_kind_[static_cast<std::size_t>(kind)] -= size;
    held_ -= size;
  }

  std::atomic<Bytes> limit_;
  ledger::Share* share_ = nullptr;
  ledger::Share* site_ = nullptr;
  Bytes job_limit_ = kUnlimited;
  Bytes ceiling_ = kUnlimited;
  Bytes held_ = 0;
  Bytes in_transit_ = 0;
  Bytes turnover_ = 0;
  std::atomic<Bytes> peak_ = 0;
  std::array<Bytes, kKindNames.size()> by_kind_{};
};

}  // namespace gpuguard
