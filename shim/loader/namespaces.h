// dlmopen can load a second driver or NVML, whose contexts and handles mean nothing to the first. Our own
// calls go to one copy of each, so only that copy is counted: the first that is used.
#pragma once

#include <dlfcn.h>

#include <atomic>

#include "shim/loader/hook.h"

namespace gpuguard {

// Set once a function outside the base namespace is wrapped. Until then, no call has anything to check.
inline constinit std::atomic<bool> has_other_namespaces = false;

Lmid_t namespace_holding(const void* address);

// Where our own calls to the driver or NVML go. If the program has yet to use NVML, it is taken to be
// where the driver is.
Lmid_t counted_namespace(Api api);

// Whether this call is to the copy that is counted. If not, a limit has a hole, which is logged.
bool is_counted(const Hook& hook, Lmid_t home) noexcept;

}  // namespace gpuguard
