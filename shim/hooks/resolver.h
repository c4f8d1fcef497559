#pragma once

#include <cuda.h>

#include <functional>

#include "shim/session/session.h"

namespace gpuguard {

// What to hand out for `real`, which the driver's cuGetProcAddress gave for these arguments.
// `resolve_at` asks the driver for the same name and flags at another version.
void* hooked_entry_point(const char* base, int version, cuuint64_t flags, void* real,
                         const std::function<void*(int)>& resolve_at);

namespace hooks {

// It takes no Call, since finding a function must not start the session.
CUresult get_proc_address(auto real, const char* base, void** entry_point, int version, cuuint64_t flags,
                          auto... status) {
  const CUresult result = real(base, entry_point, version, flags, status...);
  history().note_requested_cuda(version);
  if (result != CUDA_SUCCESS || base == nullptr || entry_point == nullptr || *entry_point == nullptr)
    return result;
  const auto resolve_at = [&](int other_version) {
    void* other = nullptr;
    real(base, &other, other_version, flags, decltype(status){}...);
    return other;
  };
  *entry_point = hooked_entry_point(base, version, flags, *entry_point, std::cref(resolve_at));
  return result;
}

}  // namespace hooks
}  // namespace gpuguard
