// Logs hooked calls: each one at level debug, and otherwise the failures that stop a program from starting.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <type_traits>
#include <vector>

#include "shim/loader/hook.h"
#include "shim/log/event.h"

namespace gpuguard {

// Pointers are shown and never followed: the call may have failed because one was bad.
struct Argument {
  enum class Form { signed_number, unsigned_number, pointer };

  template <class Value>
  explicit Argument(Value value)
      : form(std::is_signed_v<Value> ? Form::signed_number : Form::unsigned_number),
        bits(static_cast<std::uint64_t>(value)) {}

  template <class Value>
  explicit Argument(Value* value) : form(Form::pointer), bits(reinterpret_cast<std::uintptr_t>(value)) {}

  Form form;
  std::uint64_t bits;
};

// While it lives, this thread's failed driver calls are kept. cuDNN and cuBLAS hide them behind a code
// of their own, but may also recover, so they are shown only if the outer call fails.
class InnerFailures {
 public:
  InnerFailures();
  InnerFailures(const InnerFailures&) = delete;
  InnerFailures& operator=(const InnerFailures&) = delete;
  ~InnerFailures();

  std::vector<Event> events;
  int last_code = 0;

 private:
  InnerFailures* outer_;
};

// What gpuguard itself has turned down during this thread's start-up call.
struct OwnRefusal {
  std::optional<Bytes> limit;
  Bytes awaited = 0;  // in vain, under GPUGUARD_WAIT
};
[[gnu::tls_model("initial-exec")]] inline constinit thread_local OwnRefusal own_refusal{};

// One that is made inside another continues it.
void begin_startup_call();

void log_call(const Hook& hook, const void* real, int code,
              std::initializer_list<Argument> arguments) noexcept;

}  // namespace gpuguard
