// Calls that change a context's implicit memory: loading code, and its stack and heap limits.
#pragma once

#include "shim/books/admission.h"
#include "shim/books/estimates.h"

namespace gpuguard::hooks {

CUresult load_code(auto real, auto... args) {
  ImplicitChange change;
  const CUresult result = real(args...);
  if (result == CUDA_SUCCESS) change.code_loaded();
  return result;
}

CUresult unload_code(auto real, auto code) {
  ImplicitChange change;
  const CUresult result = real(code);
  if (result == CUDA_SUCCESS) change.code_unloaded();
  return result;
}

CUresult look_up_kernel(auto real, auto... args) {
  expect_late_memory();
  return real(args...);
}

// Of the limits, only the stack's takes its memory at once, and an amount that is known beforehand.
CUresult set_context_limit(auto real, CUlimit limit, std::size_t value) {
  const auto set = [&] {
    ImplicitChange change;
    const CUresult result = real(limit, value);
    if (result == CUDA_SUCCESS) change.limit_set(limit, value);
    return result;
  };
  const Context* context = limit == CU_LIMIT_STACK_SIZE ? current_context() : nullptr;
  if (context == nullptr || !context->card->is_measured) return set();
  Card& card = *context->card;
  const Bytes growth = times(minus(value, current_stack_size()), card.facts.resident_threads);
  const auto settle = [&](Reservation& reservation) {
    const Locked locked(books().lock);
    return reservation.try_settle(Kind::implicit, card.own_entry.is_known() ? growth : 0);
  };
  return admit(
      card, growth, [&] { return cost_between(growth, growth); }, set, settle, [] {});
}

}  // namespace gpuguard::hooks
