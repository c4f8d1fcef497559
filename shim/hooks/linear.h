// Memory with an address of its own: plain, pitched, managed and pinned.
#pragma once

#include "policy/growth.h"
#include "shim/books/addresses.h"
#include "shim/books/paging.h"

namespace gpuguard::hooks {

inline CUdeviceptr as_address(CUdeviceptr address) { return address; }
inline CUdeviceptr as_address(void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

inline void give_back(CUdeviceptr_v1 address) { driver().cuMemFree(address); }
inline void give_back(CUdeviceptr address) { driver().cuMemFree_v2(address); }
inline void give_back(void* pointer) { driver().cuMemFreeHost(pointer); }

// `size_taken` is read once the driver has answered.
CUresult take_linear(Context* context, Kind kind, auto* address, Bytes size, auto take, auto size_taken) {
  // The driver has its own answer to these.
  if (context == nullptr || address == nullptr || size == 0) return take();
  return admit_blocks(
      *context, kind, size, take, [&] { return Extent{as_address(*address), size_taken()}; },
      [&] { give_back(std::exchange(*address, {})); });
}

CUresult take_linear(Context* context, Kind kind, auto* address, Bytes size, auto take) {
  return take_linear(context, kind, address, size, take, [size] { return size; });
}

CUresult allocate(auto real, auto* address, auto size) {
  return take_linear(current_context(), Kind::linear, address, size, [&] { return real(address, size); });
}

CUresult allocate_or_page(auto real, CUdeviceptr* address, std::size_t size) {
  if (size < kSmallestArena || session().settings.growth != Growth::paged) [[likely]]
    return allocate(real, address, size);
  Context* context = current_context();
  if (context == nullptr || !should_page(*context->card, size)) return allocate(real, address, size);
  CUresult managed = CUDA_SUCCESS;
  const CUresult result = take_linear(context, Kind::paged, address, size, [&] {
    return managed = driver().cuMemAllocManaged(address, size, CU_MEM_ATTACH_GLOBAL);
  });
  if (result == CUDA_SUCCESS) report_paged(*context->card, size);
  return managed == CUDA_SUCCESS ? result : allocate(real, address, size);
}

CUresult allocate_pitched(auto real, auto* address, auto* pitch, auto width, auto height,
                          unsigned element_size) {
  return take_linear(
      current_context(), Kind::linear, address, times(width, height),
      [&] { return real(address, pitch, width, height, element_size); },
      [&] { return times(*pitch, height); });
}

// In full: the card commits it unseen, at any later time.
CUresult allocate_managed(auto real, CUdeviceptr* address, std::size_t size, unsigned flags) {
  return take_linear(current_context(), Kind::managed, address, size,
                     [&] { return real(address, size, flags); });
}

// Only on an integrated GPU does host memory come from the GPU's own.
CUresult allocate_pinned(auto real, void** pointer, auto size, auto... flags) {
  Context* context = current_context();
  if (context != nullptr && !context->card->facts.is_integrated) context = nullptr;
  return take_linear(context, Kind::pinned, pointer, size, [&] { return real(pointer, size, flags...); });
}

CUresult free_memory(auto real, auto address) {
  Release release(as_address(address));
  const CUresult result = real(address);
  if (result == CUDA_SUCCESS) release.finish();
  return result;
}

CUresult get_ipc_handle(auto real, CUipcMemHandle* handle, CUdeviceptr address) {
  const CUresult result = real(handle, address);
  if (result != CUDA_SUCCESS) explain_if_paged(address);
  return result;
}

}  // namespace gpuguard::hooks
