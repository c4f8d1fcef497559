// Calls that tell something even when they succeed. `observe` runs after a hooked call, policy or none.
#pragma once

#include <cuda.h>

#include <algorithm>

#include "shim/explain/history.h"

namespace gpuguard {

template <std::size_t Size>
struct BaseName {
  constexpr BaseName(const char (&name)[Size]) { std::copy_n(name, Size, text); }
  char text[Size]{};
};

template <BaseName>
struct Called {};

void note_init(bool has_succeeded);
void note_driver_version(int version);
void note_requested_version(int version);
void note_cudnn(const void* function);
void note_cudnn_created(const void* function, bool has_succeeded);
void note_cudnn_property(int property);
void note_cudnn_destroyed();

inline void note_allocation(CUresult result, Bytes size) {
  if (size > largest_allocation.load(std::memory_order_relaxed) && result == CUDA_SUCCESS)
    largest_allocation = size;
}

template <BaseName Name>
void observe(Called<Name>, const void*, auto...) {}

inline void observe(Called<"cuInit">, const void*, CUresult result, unsigned) {
  note_init(result == CUDA_SUCCESS);
}

inline void observe(Called<"cuDriverGetVersion">, const void*, CUresult result, int* version) {
  if (result == CUDA_SUCCESS) note_driver_version(*version);
}

void observe(Called<"cuGetProcAddress">, const void*, CUresult, const char*, void**, int version, auto...) {
  if (version > history().newest_requested_cuda.load(std::memory_order_relaxed))
    note_requested_version(version);
}

inline void observe(Called<"cuMemAlloc">, const void*, CUresult result, CUdeviceptr*, std::size_t size) {
  note_allocation(result, size);
}

inline void observe(Called<"cuMemCreate">, const void*, CUresult result, CUmemGenericAllocationHandle*,
                    std::size_t size, const CUmemAllocationProp*, unsigned long long) {
  note_allocation(result, size);
}

inline void observe(Called<"cudnnCreate">, const void* real, int result, void**) {
  note_cudnn_created(real, result == 0);
}
inline void observe(Called<"cudnnGetVersion">, const void* real, std::size_t) { note_cudnn(real); }
inline void observe(Called<"cudnnDestroy">, const void*, int, void*) { note_cudnn_destroyed(); }

inline void observe(Called<"cudnnGetProperty">, const void* real, int, int property, int*) {
  note_cudnn(real);
  note_cudnn_property(property);
}

}  // namespace gpuguard
