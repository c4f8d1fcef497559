// One process's view of the simulated driver. One mutex guards all of it.
#pragma once

#include <cuda.h>

#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "tools/simulator/card_counts.h"
#include "tools/simulator/driver/heap.h"
#include "tools/simulator/faults.h"

namespace gpusim {

inline constexpr int kMultiprocessors = 40;
inline constexpr int kThreadsPerMultiprocessor = 2048;
inline constexpr Size kPoolStep = 32 * kMiB;

enum class Kind { linear, narrow, managed, array, pinned };  // narrow: for the 32-bit ABI

struct Allocation {
  CUcontext context;
  Kind kind;
  Size size;
};

// Memory from cuMemCreate, which goes back to the card with its last holder.
struct Physical {
  Physical(int on, Size bytes, Use as = Use::listed) : card(on), size(bytes), use(as) {}
  Physical(const Physical&) = delete;
  Physical& operator=(const Physical&) = delete;
  ~Physical() {
    if (card >= 0) return_to_card(card, size, use);
  }

  int card;  // -1 on the host
  Size size;
  Use use;
  int references = 1;
};

struct Array {
  CUcontext context;
  Size size;
  Address backing;  // 0 if sparse or deferred
  std::shared_ptr<Physical> bound;
};

struct GraphStep {
  Address address;
  Size size;  // 0 for a free
  CUdevice device;
};

}  // namespace gpusim

struct CUctx_st {
  CUdevice device;
  bool is_live = false;
  int references = 0;
  gpusim::Size implicit = 0;
  bool has_heap = false;  // for malloc in kernels
  bool is_32_bit = false;
  std::map<CUlimit, gpusim::Size> limits{};
  std::map<gpusim::Kind, gpusim::Heap> heaps{};
};

struct CUgraph_st {
  std::vector<gpusim::GraphStep> steps;
  std::vector<std::shared_ptr<gpusim::Address>> addresses;  // shared with its instances
};

struct CUstream_st {
  CUcontext context = nullptr;
  bool is_blocking = true;
  CUgraph capture = nullptr;
  CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  pthread_t capturing_thread{};
  bool is_capture_broken = false;
  const volatile std::uint32_t* awaited = nullptr;
  std::uint32_t awaited_value = 0;
  std::vector<gpusim::Address> queued_frees{};
};

// A pool maps idle memory wherever it is needed, but only in whole steps.
struct CUmemPoolHandle_st {
  int card;  // -1 on the host
  gpusim::Use use;
  gpusim::FreeRanges addresses;
  std::map<gpusim::Address, int> sharers_of_step{};
  std::map<CUstream, gpusim::Size> unobserved_frees{};
  gpusim::Size reserved = 0;
  gpusim::Size used = 0;
  gpusim::Size release_threshold = 0;
  bool is_destroyed = false;
};

namespace gpusim {

struct Device {
  int card;
  CUctx_st primary;
  CUmemoryPool default_pool = nullptr;
  CUmemoryPool current_pool = nullptr;
  Size graph_reserve = 0;
  std::map<Address, Size> graph_allocations{};
  std::set<CUstream> graph_streams{};  // with a launch that the host has not seen end
};

struct State {
  std::mutex mutex;
  std::atomic<bool> is_started = false;
  bool is_forked = false;
  std::vector<Device> devices;
  std::list<CUctx_st> contexts;
  std::set<CUstream> streams;
  std::set<CUstream> capturing;
  FreeRanges addresses{{Address{0x40} << 40, Size{1} << 44}};
  FreeRanges narrow_addresses{{kBlock, (Size{1} << 32) - kBlock}};
  std::unordered_map<Address, Allocation> allocations;
  std::map<Address, Span> managed_blocks;
  std::set<Address> touched_pages;
  std::unordered_map<Address, std::pair<CUmemoryPool, Size>> pooled;
  std::list<CUmemPoolHandle_st> pools;
  std::map<const void*, std::unique_ptr<Array>> arrays;
  std::unordered_map<CUmemGenericAllocationHandle, std::shared_ptr<Physical>> handles;
  std::map<Address, std::pair<std::shared_ptr<Physical>, Size>> mappings;
};

inline State& state() {
  static auto* instance = new State;
  return *instance;
}

inline void require(bool condition, CUresult code = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) throw code;  // NOLINT(*throw-by-value*, *exception-baseclass)
}

template <class Value, class From>
void store(Value* into, From value) {
  require(into != nullptr);
  *into = static_cast<Value>(value);
}

// Runs an entry point's body, which fails by `require`.
CUresult call(const char* symbol, auto body) {
  if (const int fault = injected_fault(symbol)) return static_cast<CUresult>(fault);
  if (!state().is_started) return CUDA_ERROR_NOT_INITIALIZED;
  try {
    const std::lock_guard lock(state().mutex);
    body();
    return CUDA_SUCCESS;
  } catch (const CUresult& code) {
    return code;
  }
}

inline void take(int card, Size size, Use use = Use::listed) {
  require(card < 0 || take_from_card(card, size, use), CUDA_ERROR_OUT_OF_MEMORY);
}

inline void give(int card, Size size, Use use = Use::listed) {
  if (card >= 0) return_to_card(card, size, use);
}

// devices.cpp
Device& device_at(CUdevice ordinal);
int card_at(const CUmemLocation& location);
// The card that pays for memory there, or -1. An integrated GPU pays for the host's, which NVML does not
// list.
std::pair<int, Use> payer_at(const CUmemLocation& location);

// contexts.cpp
CUcontext current_context();
// The calls from before CUDA 3.2 work only in the contexts of that time, and their successors only in others.
inline void require_abi(bool is_32_bit) {
  require(current_context()->is_32_bit == is_32_bit, CUDA_ERROR_INVALID_CONTEXT);
}
inline int card_of(CUcontext context) { return device_at(context->device).card; }
void resize_implicit(CUcontext context, Size from, Size to);
void set_limit(CUcontext context, CUlimit limit, Size value);
void make_heap(CUcontext context);

// linear.cpp
Address allocate(Kind kind, Size size);
void free_allocation(Address address);

// pools.cpp
bool free_pooled(Address address, CUstream unobserved_in);
void observe_pools(CUstream stream);

// graphs.cpp
Address add_allocation(CUgraph graph, CUdevice device, Size size);
bool free_graph_allocation(Address address);

// streams.cpp
CUstream stream_of(CUstream handle);
inline CUstream per_thread(CUstream handle) { return handle != nullptr ? handle : CU_STREAM_PER_THREAD; }
// Every call that NVIDIA does not promise to be safe during a capture is taken to be unsafe.
void unsafe_call();

}  // namespace gpusim
