// Reaches the driver as NVIDIA's own libraries do: dlopen, dlsym, and then cuGetProcAddress through itself.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>
#include <dlfcn.h>

namespace gpusim {

inline void* driver_entry_point(const char* base, int version, cuuint64_t flags = 0) {
  static const auto resolver = []() -> PFN_cuGetProcAddress_v12000 {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    void* found = library != nullptr ? dlsym(library, "cuGetProcAddress_v2") : nullptr;
    if (found != nullptr)
      reinterpret_cast<PFN_cuGetProcAddress_v12000>(found)("cuGetProcAddress", &found, 12000, 0, nullptr);
    return reinterpret_cast<PFN_cuGetProcAddress_v12000>(found);
  }();
  void* found = nullptr;
  if (resolver != nullptr) resolver(base, &found, version, flags, nullptr);
  return found;
}

template <class Pointer, class... Args>
CUresult call_driver(void* entry_point, Args... args) {
  constexpr auto kNoDriver = static_cast<CUresult>(35);
  return entry_point != nullptr ? reinterpret_cast<Pointer>(entry_point)(args...) : kNoDriver;
}

}  // namespace gpusim

// Calls one ABI of a driver function: DRIVER(cuMemAlloc, 3020, &address, size).
#define DRIVER(base, version, ...)                                         \
  gpusim::call_driver<PFN_##base##_v##version>([] {                        \
    static void* const found = gpusim::driver_entry_point(#base, version); \
    return found;                                                          \
  }() __VA_OPT__(, ) __VA_ARGS__)
