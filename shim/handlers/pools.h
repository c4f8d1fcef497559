// Stream-ordered allocation. The card comes from the stream or the pool, not from the current context.
#pragma once

#include "shim/handlers/graphs.h"
#include "shim/session/session.h"

namespace gpuguard::hooks {

CUresult free_async(const Call& call, auto real, CUdeviceptr address, CUstream stream) {
  Tracking& tracking = call.tracking;
  const QueuedFree free{queue_of(tracking.cuda, stream), address};
  return tracking.free_or_restore(tracking.queued_frees, free, call.events,
                                  [&] { return real(address, stream); });
}

// A pool that was never seen being made or fetched is taken to be on the stream's card.
CUresult take_pooled(const Call& call, Card& stream_card, CUmemoryPool handle, CUdeviceptr* address,
                     Bytes size, CUstream stream, auto take) {
  Tracking& tracking = call.tracking;
  Pool* pool = tracking.pools.learn(handle, &stream_card, Kind::pool);
  if (pool == nullptr || address == nullptr || size == 0) return take();
  if (tracking.cuda.is_capturing(stream)) return add_allocation(call, pool->card, size, take);
  const auto estimate = [&](const Locked& locked) { return pool->cost_of(size, locked); };
  const auto settle = [&](Reservation& reservation) {
    const RelaxedCapture relaxed(tracking.cuda, tracking.captures.is_any_open());
    const PoolReading reading = tracking.pools.read(*pool);
    return tracking.allocations.settle(*pool, reading, {*address, size}, reservation, Locked(tracking.lock),
                                       call.events);
  };
  const auto undo = [&] {
    free_async(call, call.driver().cuMemFreeAsync, std::exchange(*address, 0), stream);
    tracking.admission.make_room(*pool->card, call.events);
  };
  return tracking.admission.admit(Request{*pool->card, size, estimate, take, settle, undo}, call.events);
}

CUresult allocate_async(const Call& call, auto real, CUdeviceptr* address, std::size_t size,
                        CUstream stream) {
  const auto take = [&] { return real(address, size, stream); };
  const Context* context = find_or_adopt(call.tracking, meant_by(call, stream), call.events);
  if (context == nullptr) return take();
  CUmemoryPool pool = nullptr;
  {
    const RelaxedCapture relaxed(call.tracking.cuda, call.tracking.captures.is_any_open());
    if (const CUresult found = call.driver().cuDeviceGetMemPool(&pool, context->card->ordinal());
        found != CUDA_SUCCESS)
      return found;
  }
  return take_pooled(call, *context->card, pool, address, size, meant_by(call, stream), take);
}

CUresult allocate_from_pool(const Call& call, auto real, CUdeviceptr* address, std::size_t size,
                            CUmemoryPool pool, CUstream stream) {
  const auto take = [&] { return real(address, size, pool, stream); };
  const Context* context =
      pool != nullptr ? find_or_adopt(call.tracking, meant_by(call, stream), call.events) : nullptr;
  return context != nullptr
             ? take_pooled(call, *context->card, pool, address, size, meant_by(call, stream), take)
             : take();
}

inline void learn_pool(const Call& call, CUmemoryPool handle, const CUmemLocation& location,
                       CUmemAllocationType type) {
  Tracking& tracking = call.tracking;
  const bool is_managed = type == CU_MEM_ALLOCATION_TYPE_MANAGED;
  Card* card = tracking.cards.at(location, call.events);
  // A managed pool's location is only a preference: it can migrate to the card that uses it.
  if (card == nullptr && is_managed) {
    const Context* context = find_or_adopt_current(tracking, call.events);
    card = context != nullptr ? context->card : tracking.cards.at(0, call.events);
  }
  if (card == nullptr) {
    tracking.pools.learn(handle, tracking.cards.integrated(), Kind::pinned_pool);
  } else {
    tracking.pools.learn(handle, card, is_managed ? Kind::managed_pool : Kind::pool);
  }
}

inline void retire_pool(Trackers& trackers, CUmemoryPool handle, const HandlesHeld& held) {
  const Locked locked(trackers.lock);
  trackers.pools.retire(handle, held, locked,
                        [&](Pool& pool) { return trackers.queued_frees.await_frees_into(pool, locked); });
}

CUresult create_pool(const Call& call, auto real, CUmemoryPool* pool, const CUmemPoolProps* properties) {
  const CUresult result = real(pool, properties);
  if (result != CUDA_SUCCESS) return result;
  // The handle may be that of a pool which another thread has just destroyed, and has yet to retire.
  retire_pool(call.tracking, *pool, HandlesHeld(call.tracking.handles));
  learn_pool(call, *pool, properties->location, properties->allocType);
  return result;
}

CUresult destroy_pool(const Call& call, auto real, CUmemoryPool pool) {
  const HandlesHeld held(call.tracking.handles);
  const CUresult result = real(pool);
  if (result == CUDA_SUCCESS) retire_pool(call.tracking, pool, held);
  return result;
}

CUresult get_device_pool(const Call& call, auto real, CUmemoryPool* pool, CUdevice device) {
  const CUresult result = real(pool, device);
  if (result == CUDA_SUCCESS)
    call.tracking.pools.learn(*pool, call.tracking.cards.at(device, call.events), Kind::pool);
  return result;
}

CUresult get_location_pool(const Call& call, auto real, CUmemoryPool* pool, CUmemLocation* location,
                           CUmemAllocationType type) {
  const CUresult result = real(pool, location, type);
  if (result == CUDA_SUCCESS) learn_pool(call, *pool, *location, type);
  return result;
}

}  // namespace gpuguard::hooks
