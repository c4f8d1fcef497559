// The charge for contexts, code, streams and kernels' own memory. It is NVML's figure where NVML lists this
// process, and otherwise a guess from the card's free figure.
#pragma once

#include <optional>

#include "policy/memory/implicit_memory.h"
#include "shim/cuda/cuda.h"
#include "shim/tracking/contexts.h"

namespace gpuguard {

class ImplicitMemory {
 public:
  // This process's place in NVML's list for a card.
  OwnEntry& own_entry(const Card& card, const Locked& locked) { return cards_[locked][card].own_entry; }
  // The sum of the estimates for a card's contexts.
  Bytes estimated(const Card& card, const Locked& locked) { return cards_[locked][card].estimated; }

  // Turns a new context's reservation into a charge for its size.
  void charge_context(Context& context, Bytes reserved, Bytes size, const Locked& locked);
  void refund_context(Context& context, const Locked& locked);

  // `change` edits the context's Estimates.
  void update(Context& context, const Locked& locked, auto change) {
    Estimates estimates = context.state[locked].estimates;
    change(estimates);
    set(context, estimates, locked);
  }

  // A launch can enlarge every thread's stack, and the context keeps the larger reservation.
  void notice_stack_size(Context& context, Bytes stack_size, const Locked& locked);

  // After a call whose cost is small or comes later: a kernel that is looked up is loaded by its first
  // launch. What the card gains or loses up to the first measurement after `due_ms` is then taken to be ours.
  void expect_deferred(const Card& card, std::int64_t due_ms, const Locked& locked) {
    cards_[locked][card].deferred_due_ms = due_ms;
  }
  // It needs a swept ledger, and a reading of the card during which no charge changed.
  void notice_deferred(Context& current, Bytes in_use_on_card, const Locked& locked);
  // For a charge that the card will not show until some later time.
  void forget_last_reading(const Card& card, const Locked& locked) {
    cards_[locked][card].unexplained.reset();
  }

  // Whether the charge has risen since this was last asked, new contexts aside.
  bool has_grown(Card& card, const Locked& locked);

 private:
  struct OnCard {
    OwnEntry own_entry;
    Bytes estimated = 0;
    Bytes when_last_asked = 0;
    std::optional<std::int64_t> unexplained;  // in use beyond the charges and estimates, when last measured
    std::optional<std::int64_t> deferred_due_ms;
  };

  void set(Context& context, Estimates estimates, const Locked& locked);

  UnderLock<PerCard<OnCard>> cards_;
};

// Made just before a call that changes a context's implicit memory. `context` is the current one, or null.
class ImplicitChange {
 public:
  ImplicitChange(SpinLock& lock, Cuda& cuda, ImplicitMemory& implicit, Context* context);

  void code_loaded();
  void code_unloaded();
  void limit_set(CUlimit limit, Bytes value);

 private:
  void finish(auto update);

  SpinLock& lock_;
  Cuda& cuda_;
  ImplicitMemory& implicit_;
  Context* context_;
  std::optional<MemoryFigures> before_;
  Bytes used_before_ = 0;
};

}  // namespace gpuguard
