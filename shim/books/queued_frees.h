// Frees that wait in a stream. The driver releases their memory only at a synchronise.
#pragma once

#include "shim/books/cards.h"

namespace gpuguard {

inline bool is_default(CUstream stream) {
  return stream == nullptr || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

// No other thread can name a per-thread stream, but the legacy stream waits for all of them.
inline Queue queue_of(CUstream stream) {
  return is_default(stream) ? Queue{nullptr, current_handle()} : Queue{stream, nullptr};
}

// Needs the lock. Remembers that memory comes free when this queue's work is done.
void watch(Queue queue);

// Needs the lock. After the driver has queued a free.
void queue_free(Queue queue, CUdeviceptr address, Allocation allocation);

// Needs the lock. Keeps a destroyed pool charged until the frees that may be queued for it are done.
void await_frees_into(Pool& pool);

// Needs the lock. For a context that died unseen.
void forget_frees_of(const Context& context);

// Before a stream is destroyed.
void stop_watching(CUstream stream);

// Keeps our own calls away from the queues that a call may destroy: those of one context, and those of
// primary contexts, which go with their last reference. The ones that are not dropped are then watched again.
class PausedQueues {
 public:
  explicit PausedQueues(CUcontext context);
  PausedQueues(const PausedQueues&) = delete;
  PausedQueues& operator=(const PausedQueues&) = delete;
  ~PausedQueues();

  [[nodiscard]] bool has_any() const { return !paused_.empty(); }
  void drop_those_of_context();
  void drop_those_of_primary(CUdevice device);

 private:
  void drop_if(auto is_gone);

  CUcontext context_;
  std::vector<PausedQueue> paused_;
};

// These two need the upkeep mutex. The first never waits. The second waits for a bounded time, because a
// stream may itself be waiting for the host or for a peer.
void settle_pending_frees();
void wait_for_frees();

}  // namespace gpuguard
