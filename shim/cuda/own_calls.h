// Tells the calls that a hook makes from the program's own.
#pragma once

#include <array>

#include "shim/events/call.h"

namespace gpuguard {

// The hooks that this thread is inside. Initial-exec, so reading it never allocates.
using ActiveHooks = std::array<const Hook*, kApiCount>;
[[gnu::tls_model("initial-exec")]] inline constinit thread_local ActiveHooks active_hooks{};

inline const Hook*& active_hook(Api api) { return active_hooks[static_cast<std::size_t>(api)]; }

// Keeps our own calls out of our hooks, should the library forward them to another copy of itself.
class OwnCalls {
 public:
  explicit OwnCalls(Api api) : active_(active_hook(api)), outer_(active_) {
    if (outer_ == nullptr) active_ = &kOwnCall;
  }
  OwnCalls(const OwnCalls&) = delete;
  OwnCalls& operator=(const OwnCalls&) = delete;
  ~OwnCalls() { active_ = outer_; }

 private:
  static constexpr Hook kOwnCall{"", "", 0, Flavour::no_stream, Role::memory, Api::driver, ""};

  const Hook*& active_;
  const Hook* outer_;
};

// At exit: whether this thread is inside a hook that may hold our locks. No hook of these two kinds calls
// exit.
inline bool is_hook_interrupted() {
  return active_hook(Api::driver) != nullptr || active_hook(Api::nvml) != nullptr;
}

}  // namespace gpuguard
