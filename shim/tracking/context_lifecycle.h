// The cost of a context, from its creation to the refund of what dies with it.
#pragma once

#include "shim/tracking/admission.h"
#include "shim/tracking/context_size.h"

namespace gpuguard {

// The slow part of the next function.
Context* look_up_or_adopt(Tracking& tracking, CUcontext handle, Outbox& events);

// These three find a context. One that was made behind our back is adopted, which charges and measures it, so
// the caller must hold no lock. They give null for what the driver does not accept, and throw OwnCallFailed.
inline Context* find_or_adopt(Tracking& tracking, CUcontext handle, Outbox& events) {
  Context* known = tracking.contexts.cached(handle);
  return known != nullptr ? known : look_up_or_adopt(tracking, handle, events);
}
inline Context* find_or_adopt_current(Tracking& tracking, Outbox& events) {
  CUcontext handle = nullptr;
  const CUresult result = tracking.cuda.driver().cuCtxGetCurrent(&handle);
  return result == CUDA_SUCCESS || answered(result) ? find_or_adopt(tracking, handle, events) : nullptr;
}
Context* find_or_adopt(Tracking& tracking, CUstream stream, Outbox& events);

// Made just before the driver creates a context. It reserves the size that the context is expected to have.
class ContextBirth {
 public:
  enum class Of { created, primary, existing };

  ContextBirth(Tracking& tracking, Card& card, Of kind, Outbox& events);
  ContextBirth(const ContextBirth&) = delete;
  ContextBirth& operator=(const ContextBirth&) = delete;
  ~ContextBirth();

  // False if there is no room. Only a job's first context on a card may pass its limit.
  explicit operator bool() const { return gauge_ != nullptr; }

  // Charges the context, unless it is the primary one and charged already. Returns false if it proved too
  // large, and must be destroyed. `handle` may be null for a primary one.
  bool finish(CUcontext handle);

 private:
  bool reserve();
  void start_gauge();
  bool try_reserve(Bytes size, Bytes margin);
  Context* enter(CUcontext handle);
  bool charge(Context& context, Bytes size, Bytes stack_size);

  Tracking& tracking_;
  Card& card_;
  const Of kind_;
  Outbox& events_;
  std::shared_ptr<ContextGauge> gauge_;
  Bytes reserved_ = 0;
  bool has_reserved_primary_ = false;
};

// Made just before a call that may destroy contexts: the one with this handle, and any primary one. A created
// one leaves the tracker first, since the driver can give its handle to another thread at once.
class ContextDeath {
 public:
  ContextDeath(Tracking& tracking, CUcontext handle, Outbox& events);
  ContextDeath(const ContextDeath&) = delete;
  ContextDeath& operator=(const ContextDeath&) = delete;
  ~ContextDeath();

  // Refunds that context, the primary context of `reset`, and each primary one that is now inactive.
  void finish(const Card* reset = nullptr);

 private:
  void drop_queues_if(auto is_gone);

  Tracking& tracking_;
  CUcontext handle_;
  Outbox& events_;
  const ReleaseUnderWay under_way_;
  std::vector<PausedQueue> queues_;
  std::unique_ptr<Context> context_;
};

}  // namespace gpuguard
