// Guesses at implicit memory from the card's free figure, for where NVML does not list this process.
#pragma once

#include <optional>

#include "shim/books/card.h"

namespace gpuguard {

Bytes current_stack_size();

// Needs the lock.
void set_estimates(Context& context, Estimates estimates);

// Made just before a call that changes the current context's implicit memory.
class ImplicitChange {
 public:
  ImplicitChange();

  void code_loaded();
  void code_unloaded();
  void limit_set(CUlimit limit, Bytes value);

 private:
  void finish(auto update);

  Context* context_;
  std::optional<MemoryFigures> before_;
  Bytes used_before_ = 0;
};

// A launch can enlarge every thread's stack, and the context keeps the larger reservation.
void notice_stack_growth(Context& current);

// Before a call whose cost is small or comes later: a kernel that is looked up is loaded by its first launch.
// What the card gains or loses up to the first measurement after it is due is then taken to be ours.
void expect_late_memory();

// Needs the lock, a swept ledger, and a reading of the card during which the books stood still.
void notice_late_memory(Context& current, Bytes in_use_on_card);

}  // namespace gpuguard
