// The virtual memory API. Only cuMemCreate is ever refused: frameworks treat a failed mapping as fatal.
#pragma once

#include <span>

#include "shim/session/session.h"
#include "shim/tracking/context_lifecycle.h"

namespace gpuguard::hooks {

using PhysicalId = CUmemGenericAllocationHandle;

CUresult create_physical(const Call& call, auto real, PhysicalId* handle, std::size_t size,
                         const CUmemAllocationProp* properties, unsigned long long flags) {
  Tracking& tracking = call.tracking;
  const auto take = [&] { return real(handle, size, properties, flags); };
  if (handle == nullptr || properties == nullptr) return take();
  const bool is_on_host = is_host(properties->location);
  Card* card =
      is_on_host ? tracking.cards.integrated() : tracking.cards.at(properties->location, call.events);
  if (card == nullptr) return take();
  const auto estimate = [&](const Locked&) { return cost_between(size, size); };
  const auto settle = [&](Reservation& reservation) {
    return tracking.mappings.settle(*card, is_on_host ? Kind::pinned : Kind::mapped, {*handle}, size,
                                    reservation, Locked(tracking.lock), call.events);
  };
  const auto undo = [&] { call.driver().cuMemRelease(std::exchange(*handle, 0)); };
  return tracking.admission.admit(Request{*card, size, estimate, take, settle, undo}, call.events);
}

CUresult release_physical(const Call& call, auto real, PhysicalId handle) {
  return call.tracking.free_or_restore(call.tracking.mappings, PhysicalHandle{handle}, call.events,
                                       [&] { return real(handle); });
}

CUresult retain_physical(const Call& call, auto real, PhysicalId* handle, void* address) {
  const CUresult result = real(handle, address);
  if (result == CUDA_SUCCESS)
    call.tracking.mappings.retain({*handle}, reinterpret_cast<CUdeviceptr>(address),
                                  Locked(call.tracking.lock), call.events);
  return result;
}

// An import costs nothing, but importing our own memory may return our own handle, to be released once more.
CUresult import_physical(const Call& call, auto real, PhysicalId* handle, void* shareable,
                         CUmemAllocationHandleType type) {
  const CUresult result = real(handle, shareable, type);
  if (result == CUDA_SUCCESS)
    call.tracking.mappings.retain({*handle}, 0, Locked(call.tracking.lock), call.events);
  return result;
}

CUresult map_physical(const Call& call, auto real, CUdeviceptr address, std::size_t size, std::size_t offset,
                      PhysicalId handle, unsigned long long flags) {
  const CUresult result = real(address, size, offset, handle, flags);
  if (result == CUDA_SUCCESS)
    call.tracking.mappings.map({address, size}, {handle}, Locked(call.tracking.lock), call.events);
  return result;
}

CUresult unmap_physical(const Call& call, auto real, CUdeviceptr address, std::size_t size) {
  return call.tracking.free_or_restore(call.tracking.mappings, Extent{address, size}, call.events,
                                       [&] { return real(address, size); });
}

CUresult map_array(const Call& call, auto real, CUarrayMapInfo* changes, unsigned count, CUstream stream) {
  const ReleaseUnderWay under_way(call.tracking);
  const CUresult result = real(changes, count, stream);
  if (result != CUDA_SUCCESS) return result;
  const Context* context = find_or_adopt_current(call.tracking, call.events);
  for (const Locked locked(call.tracking.lock); const CUarrayMapInfo& change : std::span(changes, count))
    call.tracking.mappings.bind(change, context, locked, call.events);
  return result;
}

}  // namespace gpuguard::hooks
