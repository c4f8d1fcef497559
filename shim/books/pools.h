// Stream-ordered pools and graph memory. The card counts a pool's whole reserve, so that is what we charge.
#pragma once

#include <optional>

#include "shim/books/admission.h"

namespace gpuguard {

// Remembers where a pool's memory lives, unless that is known. A null card is the host.
Pool* learn_pool(CUmemoryPool handle, Card* card, Kind kind);
void learn_pool(CUmemoryPool handle, const CUmemLocation& location, CUmemAllocationType type);

// Needs the upkeep mutex. The reserve is refunded with the pool's last allocation.
void retire_pool(CUmemoryPool handle);

// Needs the lock.
void return_to_pool(Pool& pool, Bytes size);

// Needs the lock.
inline auto cost_from(const Pool& pool, Bytes size) {
  constexpr Bytes kGrowthStep = 32 * kMiB;
  const Bytes beyond_idle = minus(size, minus(pool.charged, pool.live));
  return cost_between(beyond_idle, beyond_idle == 0 ? 0 : round_up(size, kGrowthStep));
}

// Enters an allocation that the pool has just made, unless the pool grew by more than fits.
bool settle_pooled(Pool& pool, Reservation& reservation, CUdeviceptr address, Bytes size);

// From now on, graphs may take memory on this card.
void expect_graph_memory(Card& card);

// Needs the upkeep mutex. Uploads a graph, which is when its allocations take memory, and refuses it if they
// do not fit. Any other failure is left for the program's own call to meet.
CUresult admit_graph(CUgraphExec graph, CUstream stream);

// These two need the upkeep mutex.
void reread_pools(Card& card);
void trim_pools(Card& card);

}  // namespace gpuguard
