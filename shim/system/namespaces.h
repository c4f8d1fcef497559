// The namespaces that dlmopen makes.
#pragma once

#include <dlfcn.h>

#include <atomic>

namespace gpuguard {

// Set once a function outside the base namespace is wrapped. Until then, no call has anything to check.
inline constinit std::atomic<bool> has_other_namespaces = false;

Lmid_t namespace_holding(const void* address);

}  // namespace gpuguard
