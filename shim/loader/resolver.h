#pragma once

#include <cuda.h>

#include <functional>

namespace gpuguard {

// What to hand out for `real`, which the driver's cuGetProcAddress gave for these arguments.
// `resolve_at` asks the driver for the same name and flags at another version.
void* hooked_entry_point(const char* base, int version, cuuint64_t flags, void* real,
                         const std::function<void*(int)>& resolve_at);

}  // namespace gpuguard
