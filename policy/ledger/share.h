// One process's part in its job's ledger. Not synchronised among threads: the caller holds a lock.
// If the ledger cannot be used, the share stands alone, keeps trying, and has a problem to report.
#pragma once

#include <atomic>
#include <optional>

#include "policy/clock.h"
#include "policy/ledger/files.h"

namespace gpuguard::ledger {

struct Address {
  std::string base;
  std::string name;
};

class Share {
 public:
  Share(Address address, const Description& description, const Member& member);
  Share(const Share&) = delete;
  Share& operator=(const Share&) = delete;
  ~Share() { detach(); }

  [[nodiscard]] const Address& address() const { return address_; }
  [[nodiscard]] Bytes held() const { return own_.bytes; }

  // The job's limit, which gpuguard set may have changed. Call it before the next two: it checks the file for
  // them.
  Bytes limit() {
    if (const auto changed = is_attached() ? unseal(atomically(ledger_->changed_limit).load()) : std::nullopt)
      changed_limit_ = changed;
    return changed_limit_.value_or(description_.limit);
  }

  [[nodiscard]] Bytes held_by_others() const { return ledger_ != nullptr ? survey().others : 0; }

  [[nodiscard]] std::size_t other_holders() const { return ledger_ != nullptr ? survey().other_holders : 0; }

  // Raises this process's holding, unless the job would pass `limit`. Of racing processes, exactly one wins.
  [[nodiscard]] bool try_raise(Bytes to, Bytes limit);

  // For a lower holding, or for memory that is taken already.
  void set(Bytes to);

  // Takes back what dead processes held.
  void sweep();
  // After limit.
  void sweep_if_stale() {
    if (held_by_others() != 0 && swept_ms_ != coarse_time_ms()) sweep();
  }

  // Joins the ledger again if its file has changed.
  void check();

  void count_refusal(Bytes size);
  [[nodiscard]] Admission admission();
  void set_admission(Admission from, Admission to);

  // At exit. The lock stays until the process is gone, as its memory does.
  void remove_if_last() const;

  // Why the ledger cannot be used, once.
  std::string take_problem() { return std::exchange(problem_, ""); }

  // A forked child must not keep its parent's locks alive.
  static void close_inherited();

 private:
  struct Survey {
    Bytes others = 0;
    std::size_t other_holders = 0;
    bool has_earlier_rival = false;
    bool has_later_rival = false;
  };

  template <class Value>
  static std::atomic_ref<Value> atomically(Value& value) {
    return std::atomic_ref<Value>(value);
  }

  // Once in each tick of the clock, makes sure that the file has not been cut short under our mapping.
  // Its deletion does no harm to the mapping, and takes a slower call to see, so that is left to `check`.
  bool is_attached() {
    if (const std::uint64_t tick = fine_tick(); tick != checked_tick_) [[unlikely]] {
      checked_tick_ = tick;
      if (ledger_ == nullptr || !is_mapping_intact()) check();
    }
    return ledger_ != nullptr;
  }

  [[nodiscard]] bool is_mapping_intact() const;
  [[nodiscard]] bool is_intact() const;
  void attach();
  bool try_attach(const File& folder, bool is_last_try);
  std::optional<std::size_t> claim_slot(const File& file);
  void sweep(const File& file);
  void detach();
  [[nodiscard]] std::size_t slots_in_use() const;
  [[nodiscard]] Survey survey() const;
  bool contend(Bytes to, Bytes limit);
  void publish(Bytes size, bool is_pending, std::memory_order order);
  void raise_peak(Bytes total);

  const Address address_;
  const std::string path_;
  const Description description_;
  const Member member_;

  Layout* ledger_ = nullptr;
  std::size_t slot_ = kSlots;
  ino_t inode_ = 0;
  File lock_holder_;  // only where the mapping does not keep the lock
  Holding own_{};
  std::optional<Bytes> changed_limit_;
  std::uint64_t checked_tick_ = 0;
  std::int64_t swept_ms_ = 0;
  std::int64_t retry_ms_ = 0;
  bool has_had_problem_ = false;
  std::string problem_;
};

}  // namespace gpuguard::ledger
