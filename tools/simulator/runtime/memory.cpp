#include "tools/simulator/runtime/runtime.h"

using namespace gpusim;

namespace {

CUdeviceptr* as_address(void** pointer) { return reinterpret_cast<CUdeviceptr*>(pointer); }
CUdeviceptr address_of(void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** pointer, size_t size) {
  *pointer = nullptr;
  return in_context(
      [&] { return size != 0 ? DRIVER(cuMemAlloc, 3020, as_address(pointer), size) : CUDA_SUCCESS; });
}
cudaError_t cudaMallocManaged(void** pointer, size_t size, unsigned flags) {
  return in_context([&] { return DRIVER(cuMemAllocManaged, 6000, as_address(pointer), size, flags); });
}
cudaError_t cudaFree(void* pointer) {
  return in_context(
      [&] { return pointer != nullptr ? DRIVER(cuMemFree, 3020, address_of(pointer)) : CUDA_SUCCESS; });
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned flags) {
  return in_context([&] { return DRIVER(cuMemHostAlloc, 2020, pointer, size, flags); });
}
cudaError_t cudaMallocHost(void** pointer, size_t size) { return cudaHostAlloc(pointer, size, 0); }
cudaError_t cudaFreeHost(void* pointer) {
  return in_context([&] { return DRIVER(cuMemFreeHost, 2000, pointer); });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return in_context([&] { return DRIVER(cuMemGetInfo, 3020, free, total); });
}

cudaError_t cudaMallocAsync(void** pointer, size_t size, cudaStream_t stream) {
  return in_context([&] { return DRIVER(cuMemAllocAsync, 11020, as_address(pointer), size, stream); });
}
cudaError_t cudaFreeAsync(void* pointer, cudaStream_t stream) {
  return in_context([&] { return DRIVER(cuMemFreeAsync, 11020, address_of(pointer), stream); });
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int device) {
  return in_context([&] { return DRIVER(cuDeviceGetDefaultMemPool, 11020, pool, device); });
}
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, cudaMemPoolAttr which, void* value) {
  return finish(DRIVER(cuMemPoolSetAttribute, 11020, pool, static_cast<CUmemPool_attribute>(which), value));
}
cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, cudaMemPoolAttr which, void* value) {
  return finish(DRIVER(cuMemPoolGetAttribute, 11020, pool, static_cast<CUmemPool_attribute>(which), value));
}
cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t keep) {
  return finish(DRIVER(cuMemPoolTrimTo, 11020, pool, keep));
}

}  // extern "C"
