// Which card and context a call is about.
#pragma once

#include "shim/session.h"

namespace gpuguard {

inline const Driver& driver() { return books().driver.get(); }

// Whether one of our own calls succeeded. Throws OwnCallFailed unless the program's call is bound to fail
// too.
bool answered(CUresult code);

// "" and 0 if the driver does not say.
std::string uuid_of(CUdevice device);
Bytes attribute_of(CUdevice device, CUdevice_attribute attribute);

// Null if the driver knows no such device. Throws OwnCallFailed.
Card* card_at(CUdevice ordinal);

// Null for a location on the host.
Card* card_at(const CUmemLocation& location);

inline bool is_host(const CUmemLocation& location) {
  return location.type >= CU_MEM_LOCATION_TYPE_HOST &&
         location.type <= CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT;
}

// The GPU whose memory is also the host's, if there is one.
Card* integrated_card();

// After cuInit: learns every card, and warns of entries in the limit that fit none.
void survey_cards();

void report_peaks();

// Rises whenever a context handle may have changed its meaning.
inline constinit std::atomic<std::uint64_t> context_generation = 1;

struct RecentContext {
  CUcontext handle;
  std::uint64_t generation;
  Context* context;
};
[[gnu::tls_model("initial-exec")]] inline constinit thread_local RecentContext recent_context{};

Context* look_up_context(CUcontext handle);

// Null for a handle that the driver does not accept. Throws OwnCallFailed.
inline Context* context_of(CUcontext handle) {
  const RecentContext& recent = recent_context;
  if (recent.handle == handle && recent.generation == context_generation.load(std::memory_order_acquire)) {
    return recent.context;
  }
  return look_up_context(handle);
}

inline CUcontext current_handle() {
  CUcontext handle = nullptr;
  driver().cuCtxGetCurrent(&handle);
  return handle;
}

// Null if this thread has none; the driver then fails the program's call itself.
inline Context* current_context() {
  CUcontext handle = nullptr;
  const CUresult result = driver().cuCtxGetCurrent(&handle);
  return result == CUDA_SUCCESS || answered(result) ? context_of(handle) : nullptr;
}

// Makes a context current for a moment. Null changes nothing.
class Visit {
 public:
  explicit Visit(CUcontext handle)
      : is_pushed_(handle != nullptr && handle != current_handle() &&
                   driver().cuCtxPushCurrent_v2(handle) == CUDA_SUCCESS) {}
  Visit(const Visit&) = delete;
  Visit& operator=(const Visit&) = delete;
  ~Visit() {
    CUcontext popped = nullptr;
    if (is_pushed_) driver().cuCtxPopCurrent_v2(&popped);
  }

 private:
  bool is_pushed_;
};

// "GPU 0"
std::string label(const Card& card);

}  // namespace gpuguard
