// dlmopen can load a second driver or NVML, whose contexts and handles mean nothing to the first. Our own
// calls go to one copy of each, so only that copy is counted: the first that is used.
#pragma once

#include <dlfcn.h>

#include <atomic>

#include "shim/events/call.h"

namespace gpuguard {

inline constexpr Lmid_t kUndecided = -1;

// Like the loader's own state, these outlast a fork.
inline constinit std::atomic<Lmid_t> drivers_namespace = kUndecided;
inline constinit std::atomic<Lmid_t> nvmls_namespace = kUndecided;

// Returns the namespace of the copy that is counted, which is `candidate` unless another was first.
inline Lmid_t choose_namespace(Api api, Lmid_t candidate) {
  auto& chosen = api == Api::nvml ? nvmls_namespace : drivers_namespace;
  Lmid_t earlier = chosen.load();
  return earlier == kUndecided && chosen.compare_exchange_strong(earlier, candidate) ? candidate : earlier;
}

// Where our own calls to the driver or NVML go. If the program has yet to use NVML, it is taken to be
// where the driver is.
inline Lmid_t counted_namespace(Api api) {
  const Lmid_t drivers = drivers_namespace;
  return choose_namespace(api, drivers != kUndecided ? drivers : LM_ID_BASE);
}

}  // namespace gpuguard
