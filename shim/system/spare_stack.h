// A thread may have as little as 16 KiB of stack. That serves the driver, but not the loader, the unwinder or
// a diagnosis, so on such a thread each hook runs on a stack of ours.
#pragma once

#include <cstdint>

namespace gpuguard {

// Above this address, this thread is known to have room. It is learnt at the thread's first hook.
[[gnu::tls_model("initial-exec")]] inline constinit thread_local std::uintptr_t roomy_stack_from =
    UINTPTR_MAX;

inline bool may_lack_stack() {
  return reinterpret_cast<std::uintptr_t>(__builtin_frame_address(0)) < roomy_stack_from;
}

// Calls `work` with `argument`, on a spare stack if this thread's own is short. Unwinding passes through it.
void call_with_enough_stack(void (*work)(void*), void* argument);

template <class Work>
[[gnu::noinline]] auto with_enough_stack(Work work) {
  decltype(work()) result{};
  auto store = [&] { result = work(); };
  call_with_enough_stack([](void* it) { (*static_cast<decltype(store)*>(it))(); }, &store);
  return result;
}

}  // namespace gpuguard
