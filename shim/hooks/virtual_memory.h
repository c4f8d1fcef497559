// The virtual memory API. Only cuMemCreate is ever refused: frameworks treat a failed mapping as fatal.
#pragma once

#include <span>

#include "shim/books/virtual_memory.h"

namespace gpuguard::hooks {

using PhysicalId = CUmemGenericAllocationHandle;

CUresult create_physical(auto real, PhysicalId* handle, std::size_t size,
                         const CUmemAllocationProp* properties, unsigned long long flags) {
  const auto take = [&] { return real(handle, size, properties, flags); };
  if (handle == nullptr || properties == nullptr) return take();
  const bool is_on_host = is_host(properties->location);
  Card* card = is_on_host ? integrated_card() : card_at(properties->location);
  const Kind kind = is_on_host ? Kind::pinned : Kind::mapped;
  if (card == nullptr) return take();
  return admit(
      *card, size, [&] { return cost_between(size, size); }, take,
      [&](Reservation& reservation) { return settle_physical(*card, kind, reservation, *handle, size); },
      [&] { driver().cuMemRelease(std::exchange(*handle, 0)); });
}

CUresult release_physical(auto real, PhysicalId handle) {
  const ReleaseUnderWay under_way;
  auto memory = take_reference(handle);
  const CUresult result = real(handle);
  if (result != CUDA_SUCCESS) add_reference(handle, std::move(memory));
  return result;
}

CUresult retain_physical(auto real, PhysicalId* handle, void* address) {
  const CUresult result = real(handle, address);
  if (result == CUDA_SUCCESS)
    add_reference(*handle, physical_at(reinterpret_cast<CUdeviceptr>(address), *handle));
  return result;
}

// An import costs nothing, but importing our own memory may return our own handle, to be released once more.
CUresult import_physical(auto real, PhysicalId* handle, void* shareable, CUmemAllocationHandleType type) {
  const CUresult result = real(handle, shareable, type);
  if (result == CUDA_SUCCESS) add_reference(*handle, physical_of(*handle));
  return result;
}

CUresult map_physical(auto real, CUdeviceptr address, std::size_t size, std::size_t offset, PhysicalId handle,
                      unsigned long long flags) {
  const CUresult result = real(address, size, offset, handle, flags);
  if (result == CUDA_SUCCESS) add_mapping(address, size, handle);
  return result;
}

CUresult unmap_physical(auto real, CUdeviceptr address, std::size_t size) {
  const ReleaseUnderWay under_way;
  Unmapping unmapping(address, size);
  const CUresult result = real(address, size);
  if (result != CUDA_SUCCESS) unmapping.take_back();
  return result;
}

CUresult map_array(auto real, CUarrayMapInfo* changes, unsigned count, CUstream stream) {
  const ReleaseUnderWay under_way;
  const CUresult result = real(changes, count, stream);
  if (result == CUDA_SUCCESS) std::ranges::for_each(std::span(changes, count), update_binding);
  return result;
}

}  // namespace gpuguard::hooks
