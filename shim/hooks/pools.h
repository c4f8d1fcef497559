// Stream-ordered allocation. The card comes from the stream or the pool, not from the current context.
#pragma once

#include "shim/books/addresses.h"
#include "shim/books/pools.h"
#include "shim/books/queued_frees.h"
#include "shim/books/streams.h"
#include "shim/hooks/graphs.h"

namespace gpuguard::hooks {

CUresult free_async(auto real, CUdeviceptr address, CUstream stream) {
  const Queue queue = queue_of(stream);
  std::unique_lock locked(books().lock);
  const Allocation allocation = take_entry(books(), address);
  std::optional<ReleaseUnderWay> under_way;
  if (!is_pooled(allocation.kind)) under_way.emplace();
  locked.unlock();
  const CUresult result = real(address, stream);
  locked.lock();
  if (result == CUDA_SUCCESS) {
    queue_free(queue, address, allocation);
  } else if (allocation.owner != nullptr) {
    enter(books(), address, allocation);
    trace_allocation(books(), address, allocation);
  }
  return result;
}

// A pool that was never seen being made or fetched is taken to be on the stream's card.
CUresult take_pooled(Card& stream_card, CUmemoryPool handle, CUdeviceptr* address, Bytes size,
                     CUstream stream, auto take) {
  Pool* pool = learn_pool(handle, &stream_card, Kind::pool);
  if (pool == nullptr || address == nullptr || size == 0) return take();
  if (is_capturing(stream)) return add_allocation(pool->card, size, take);
  const auto undo = [&] {
    free_async(driver().cuMemFreeAsync, std::exchange(*address, 0), stream);
    make_room(*pool->card);
  };
  return admit(
      *pool->card, size, [&] { return cost_from(*pool, size); }, take,
      [&](Reservation& reservation) { return settle_pooled(*pool, reservation, *address, size); }, undo);
}

CUresult allocate_async(auto real, CUdeviceptr* address, std::size_t size, CUstream stream) {
  const auto take = [&] { return real(address, size, stream); };
  const Context* context = context_of(meant_by(stream));
  if (context == nullptr) return take();
  CUmemoryPool pool = nullptr;
  std::optional<RelaxedCapture> relaxed;
  if (books().is_capturing) relaxed.emplace();
  const CUresult found = driver().cuDeviceGetMemPool(&pool, context->card->ordinal());
  relaxed.reset();
  return found == CUDA_SUCCESS ? take_pooled(*context->card, pool, address, size, meant_by(stream), take)
                               : found;
}

CUresult allocate_from_pool(auto real, CUdeviceptr* address, std::size_t size, CUmemoryPool pool,
                            CUstream stream) {
  const auto take = [&] { return real(address, size, pool, stream); };
  const Context* context = pool != nullptr ? context_of(meant_by(stream)) : nullptr;
  return context != nullptr ? take_pooled(*context->card, pool, address, size, meant_by(stream), take)
                            : take();
}

CUresult create_pool(auto real, CUmemoryPool* pool, const CUmemPoolProps* properties) {
  const CUresult result = real(pool, properties);
  if (result != CUDA_SUCCESS) return result;
  {
    // The handle may be that of a pool which another thread has just destroyed, and has yet to retire.
    const std::lock_guard upkeep(books().upkeep);
    retire_pool(*pool);
  }
  learn_pool(*pool, properties->location, properties->allocType);
  return result;
}

CUresult destroy_pool(auto real, CUmemoryPool pool) {
  const std::lock_guard upkeep(books().upkeep);
  const CUresult result = real(pool);
  if (result == CUDA_SUCCESS) retire_pool(pool);
  return result;
}

CUresult get_device_pool(auto real, CUmemoryPool* pool, CUdevice device) {
  const CUresult result = real(pool, device);
  if (result == CUDA_SUCCESS) learn_pool(*pool, card_at(device), Kind::pool);
  return result;
}

CUresult get_location_pool(auto real, CUmemoryPool* pool, CUmemLocation* location, CUmemAllocationType type) {
  const CUresult result = real(pool, location, type);
  if (result == CUDA_SUCCESS) learn_pool(*pool, *location, type);
  return result;
}

}  // namespace gpuguard::hooks
