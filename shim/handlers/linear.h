// Memory with an address of its own: plain, pitched, managed and pinned.
#pragma once

#include "policy/settings/growth.h"
#include "shim/placement/paging.h"
#include "shim/session/session.h"
#include "shim/tracking/context_lifecycle.h"

namespace gpuguard::hooks {

inline CUdeviceptr as_address(CUdeviceptr address) { return address; }
inline CUdeviceptr as_address(void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

inline void give_back(const Driver& driver, CUdeviceptr_v1 address) { driver.cuMemFree(address); }
inline void give_back(const Driver& driver, CUdeviceptr address) { driver.cuMemFree_v2(address); }
inline void give_back(const Driver& driver, void* pointer) { driver.cuMemFreeHost(pointer); }

// For memory that is charged by the block.
inline auto estimate_blocks(Tracking& tracking, const Card& card, Kind kind, Bytes size) {
  return [&, kind, size](const Locked& locked) {
    return tracking.allocations.cost_of(card, kind, size, tracking.captures.is_any_open(), locked);
  };
}

// `size_taken` is read once the driver has answered. `is_packed` says that it surely shares a block.
CUresult take_linear(const Call& call, Context* context, Kind kind, auto* address, Bytes size, auto take,
                     auto size_taken, bool is_packed = false) {
  // The driver has its own answer to these.
  if (context == nullptr || address == nullptr || size == 0) return take();
  Tracking& tracking = call.tracking;
  const auto settle = [&](Reservation& reservation) {
    return tracking.allocations.settle(*context, kind, {as_address(*address), size_taken()}, reservation,
                                       Locked(tracking.lock), call.events);
  };
  const auto undo = [&] { give_back(call.driver(), std::exchange(*address, {})); };
  const Request request{*context->card, size,   estimate_blocks(tracking, *context->card, kind, size),
                        take,           settle, undo};
  return is_packed ? tracking.admission.admit_small(request, call.events)
                   : tracking.admission.admit(request, call.events);
}

CUresult take_linear(const Call& call, Context* context, Kind kind, auto* address, Bytes size, auto take) {
  return take_linear(
      call, context, kind, address, size, take, [size] { return size; }, size <= kLargestPacked);
}

CUresult allocate(const Call& call, auto real, auto* address, auto size) {
  return take_linear(call, find_or_adopt_current(call.tracking, call.events), Kind::linear, address, size,
                     [&] { return real(address, size); });
}

CUresult allocate_or_page(const Call& call, auto real, CUdeviceptr* address, std::size_t size) {
  if (size < kSmallestArena || call.session.settings.growth != Growth::paged) [[likely]]
    return allocate(call, real, address, size);
  Context* context = find_or_adopt_current(call.tracking, call.events);
  if (context == nullptr || !should_page(call.tracking, *context->card, size, call.events))
    return allocate(call, real, address, size);
  CUresult managed = CUDA_SUCCESS;
  const CUresult result = take_linear(call, context, Kind::paged, address, size, [&] {
    return managed = call.driver().cuMemAllocManaged(address, size, CU_MEM_ATTACH_GLOBAL);
  });
  if (result == CUDA_SUCCESS) note_paged(*context->card, size, call.events);
  return managed == CUDA_SUCCESS ? result : allocate(call, real, address, size);
}

CUresult allocate_pitched(const Call& call, auto real, auto* address, auto* pitch, auto width, auto height,
                          unsigned element_size) {
  return take_linear(
      call, find_or_adopt_current(call.tracking, call.events), Kind::linear, address, times(width, height),
      [&] { return real(address, pitch, width, height, element_size); },
      [&] { return times(*pitch, height); });
}

// In full: the card commits it unseen, at any later time.
CUresult allocate_managed(const Call& call, auto real, CUdeviceptr* address, std::size_t size,
                          unsigned flags) {
  return take_linear(call, find_or_adopt_current(call.tracking, call.events), Kind::managed, address, size,
                     [&] { return real(address, size, flags); });
}

// Only on an integrated GPU does host memory come from the GPU's own.
CUresult allocate_pinned(const Call& call, auto real, void** pointer, auto size, auto... flags) {
  Context* context = find_or_adopt_current(call.tracking, call.events);
  if (context != nullptr && !context->card->facts.is_integrated) context = nullptr;
  return take_linear(call, context, Kind::pinned, pointer, size,
                     [&] { return real(pointer, size, flags...); });
}

CUresult free_memory(const Call& call, auto real, auto address) {
  return call.tracking.free_or_restore(call.tracking.allocations, as_address(address), call.events,
                                       [&] { return real(address); });
}

CUresult get_ipc_handle(const Call& call, auto real, CUipcMemHandle* handle, CUdeviceptr address) {
  const CUresult result = real(handle, address);
  if (result != CUDA_SUCCESS) explain_if_paged(call.tracking, address, call.events);
  return result;
}

}  // namespace gpuguard::hooks
