// This process's record of the device memory that it holds.
#pragma once

#include <cuda.h>

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "policy/flat_map.h"
#include "shim/books/card.h"
#include "shim/books/driver.h"
#include "shim/books/lock.h"
#include "shim/books/nvml_reader.h"
#include "shim/lazy.h"
#include "shim/trace/trace.h"

namespace gpuguard {

struct Allocation {
  Bytes size : 56;
  Kind kind : 8;
  Owner* owner;
};

// A stream, as any thread can name it. A default stream goes by its context.
struct Queue {
  CUstream stream;
  CUcontext context;

  bool operator==(const Queue&) const = default;
};

// A queue that our own calls must not touch, because its context may be being destroyed.
struct PausedQueue {
  Queue queue;
  CUcontext owner;
  CUdevice device;  // -1 if the driver does not say
};

// Memory that the driver keeps until the host has seen the queue idle.
struct PendingFree {
  Queue queue;
  CUdeviceptr address;
  Allocation allocation;
};

class Physical;

struct PhysicalHandle {
  std::shared_ptr<Physical> memory;
  int references = 0;
};

struct Mapping {
  std::shared_ptr<Physical> memory;  // Null if it is not charged.
  Bytes size = 0;
};

// Part of a sparse or deferred array that is backed by cuMemCreate memory.
struct Binding {
  std::shared_ptr<Physical> memory;
  const Context* context;
};
using ArrayRegion = std::pair<const void*, std::array<std::uint64_t, 9>>;

struct Books {
  Books() { allocations.max_load_factor(0.8F); }  // which keeps a live block under 100 bytes

  std::unique_ptr<Trace> trace;  // Null unless one is being written.
  Lazy<Driver> driver;
  Lazy<NvmlCalls> nvml_calls;
  Lazy<NvmlReader> nvml;

  // Held while we measure, trim or wait for streams, and by the calls that would pull a stream or pool
  // from under that work. Taken before `lock`.
  std::recursive_mutex upkeep;

  // Guards the rest. Never held across a call to the driver, the loader or the log.
  Lock lock;

  std::atomic<Card*> cards = nullptr;  // A list that only grows, so it is read with no lock.
  std::map<CUcontext, std::unique_ptr<Context>> created_contexts;
  FlatMap<CUdeviceptr, Allocation> allocations;
  FlatMap<const void*, CUdeviceptr> array_addresses;
  ImaginedAddresses imagined_addresses;
  FlatMap<CUmemoryPool, Pool*> pools;  // Null for a pool on the host.
  std::atomic<bool> has_graph_memory = false;

  FlatMap<CUmemGenericAllocationHandle, PhysicalHandle> handles;
  FlatMap<CUdeviceptr, Mapping> mappings;
  std::map<ArrayRegion, Binding> bindings;
  // Calls under way that may free memory which is still charged.
  std::atomic<int> releases_under_way = 0;

  std::uint64_t streams_destroyed = 0;  // and not yet replaced
  std::map<const void*, const Context*> captures;
  std::atomic<bool> is_capturing = false;
  std::vector<Queue> freeing_queues;
  std::vector<PausedQueue> paused_queues;
  std::vector<PendingFree> pending_frees;
  std::atomic<bool> has_pending_frees = false;
};

}  // namespace gpuguard
