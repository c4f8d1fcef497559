// What happens around every hooked call, whichever route it came by.
#pragma once

#include <cuda.h>
#include <nvml.h>

#include <exception>

#include "shim/books/driver.h"
#include "shim/explain/observers.h"
#include "shim/loader/hook.h"
#include "shim/log/calls.h"
#include "shim/saved_errno.h"
#include "shim/session.h"
#include "shim/spare_stack.h"

namespace gpuguard {

// Marks this thread as inside a hook, and gives errno back afterwards.
class HookScope {
 public:
  explicit HookScope(const Hook& hook) : active_(active_hook(hook.api)) { active_ = &hook; }
  HookScope(const HookScope&) = delete;
  HookScope& operator=(const HookScope&) = delete;
  ~HookScope() { active_ = nullptr; }

 private:
  const Hook*& active_;
  SavedErrno saved_errno_;
};

template <class Row, class Result, class... Args>
Result handle(Result (*real)(Args...), Args... args) {
  try {
    return Row::handle(real, args...);
  } catch (const OwnCallFailed& failure) {
    return static_cast<Result>(failure.code);
  }
}

template <class Row, class Result, class... Args>
Result handle_and_log(Result (*real)(Args...), Args... args) {
  constexpr const Hook& hook = Row::kHook;
  Session& current = session();
  if constexpr (hook.role == Role::startup) begin_startup_call();
  std::conditional_t<is_above_driver(hook.api), InnerFailures, std::tuple<>> inner_failures;
  const Result result = current.has_policy ? handle<Row>(real, args...) : real(args...);
  const auto* function = reinterpret_cast<const void*>(real);
  observe(typename Row::Base{}, function, result, args...);
  constexpr bool kIsAlwaysNoted = hook.role == Role::startup || hook.role == Role::code;
  const bool has_failed = hook.is_failure(static_cast<int>(result));
  if (current.books.trace) [[unlikely]]
    current.books.trace->flush(hook, function, has_failed ? static_cast<int>(result) : 0);
  if (kIsAlwaysNoted || has_failed || current.log.shows(LogLevel::debug)) {
    log_call(hook, function, static_cast<int>(result), {Argument(args)...});
  }
  (void)inner_failures;
  return result;
}

template <class Row, class Result, class... Args>
[[gnu::noinline]] Result run_hook(Args... args, void* real_address) {
  constexpr const Hook& hook = Row::kHook;
  const auto real = reinterpret_cast<Result (*)(Args...)>(real_address);
  const HookScope scope(hook);
  try {
    if constexpr (hook.role == Role::resolver) {
      const Result result = Row::handle(real, args...);
      observe(typename Row::Base{}, real_address, result, args...);
      return result;
    } else {
      return handle_and_log<Row>(real, args...);
    }
  } catch (const std::exception&) {
    // The host is out of memory. Not catch (...), which would swallow a thread's cancellation.
    return static_cast<Result>(hook.api == Api::nvml ? int{NVML_ERROR_MEMORY}
                                                     : int{CUDA_ERROR_OUT_OF_MEMORY});
  }
}

// The real function comes last, so that a wrapper only loads it and jumps here.
template <class Row, class Result, class... Args>
[[gnu::noinline]] Result dispatch(Args... args, void* real) {
  // A library that forwards to another of its kind (cuDNN 9, WSL2's libcuda) makes one call, not two.
  if (active_hook(Row::kHook.api) != nullptr) return reinterpret_cast<Result (*)(Args...)>(real)(args...);
  if (may_lack_stack()) [[unlikely]]
    return with_enough_stack([=] { return run_hook<Row, Result, Args...>(args..., real); });
  return run_hook<Row, Result, Args...>(args..., real);
}

}  // namespace gpuguard
