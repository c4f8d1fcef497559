// Calls that change a context's implicit memory: loading code, and its stack and heap limits.
#pragma once

#include "shim/session/session.h"
#include "shim/tracking/context_lifecycle.h"

namespace gpuguard::hooks {

// `finish` is given the ImplicitChange if the call succeeds.
CUresult change_implicit(const Call& call, auto real_call, auto finish) {
  Tracking& tracking = call.tracking;
  ImplicitChange change(tracking.lock, tracking.cuda, tracking.implicit,
                        find_or_adopt_current(tracking, call.events));
  const CUresult result = real_call();
  if (result == CUDA_SUCCESS) std::invoke(finish, change);
  return result;
}

CUresult load_code(const Call& call, auto real, auto... args) {
  return change_implicit(call, [&] { return real(args...); }, &ImplicitChange::code_loaded);
}

CUresult unload_code(const Call& call, auto real, auto code) {
  return change_implicit(call, [&] { return real(code); }, &ImplicitChange::code_unloaded);
}

inline void expect_deferred_memory(const Call& call) {
  call.tracking.meter.expect_deferred_memory(find_or_adopt_current(call.tracking, call.events), call.events);
}

CUresult look_up_kernel(const Call& call, auto real, auto... args) {
  expect_deferred_memory(call);
  return real(args...);
}

// Of the limits, only the stack's takes its memory at once, and an amount that is known beforehand.
CUresult set_context_limit(const Call& call, auto real, CUlimit limit, std::size_t value) {
  Tracking& tracking = call.tracking;
  const auto set = [&] {
    return change_implicit(
        call, [&] { return real(limit, value); },
        [&](ImplicitChange& change) { change.limit_set(limit, value); });
  };
  const Context* context =
      limit == CU_LIMIT_STACK_SIZE ? find_or_adopt_current(tracking, call.events) : nullptr;
  if (context == nullptr || !context->card->is_measured) return set();
  Card& card = *context->card;
  const Bytes growth = times(minus(value, tracking.cuda.stack_size()), card.facts.resident_threads);
  const auto estimate = [&](const Locked&) { return cost_between(growth, growth); };
  // Without NVML's figure, the estimate has charged it already.
  const auto settle = [&](Reservation& reservation) {
    const Locked locked(tracking.lock);
    return reservation.try_settle(Kind::implicit,
                                  tracking.implicit.own_entry(card, locked).is_known() ? growth : 0, locked);
  };
  return tracking.admission.admit(Request{card, growth, estimate, set, settle, [] {}}, call.events);
}

}  // namespace gpuguard::hooks
