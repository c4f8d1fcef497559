// Frees that wait in a stream. The driver releases their memory only at a synchronise.
#pragma once

#include <functional>

#include "shim/tracking/allocations.h"
#include "shim/tracking/captures.h"
#include "shim/tracking/implicit_memory.h"

namespace gpuguard {

// A stream, as any thread can name it. A default stream goes by its context.
struct Queue {
  bool operator==(const Queue&) const = default;

  CUstream stream;
  CUcontext context;
};

inline bool is_default(CUstream stream) {
  return stream == nullptr || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

// No other thread can name a per-thread stream, but the legacy stream waits for all of them.
inline Queue queue_of(Cuda& cuda, CUstream stream) {
  return is_default(stream) ? Queue{nullptr, cuda.current_handle()} : Queue{stream, nullptr};
}

// Memory that the driver keeps until the host has seen the queue idle.
struct QueuedFree {
  [[nodiscard]] static bool needs_finish() { return true; }

  Queue queue;
  CUdeviceptr address;
  Allocation allocation{};
};

// A queue that our own calls must not touch, because its context may be being destroyed.
struct PausedQueue {
  Queue queue;
  CUcontext owner;
  CUdevice device;  // -1 if the driver does not say
};

class QueuedFrees {
 public:
  QueuedFrees(SpinLock& lock, Cuda& cuda, Allocations& allocations, ImplicitMemory& implicit,
              const Captures& captures)
      : lock_(lock), cuda_(cuda), allocations_(allocations), implicit_(implicit), captures_(captures) {}

  [[nodiscard]] bool is_any_pending() const { return is_any_pending_; }

  // Remembers that memory comes free when this queue's work is done.
  void watch(Queue queue, const Locked& locked);

  // The steps of free_or_restore.
  QueuedFree take_out(const QueuedFree& free, const Locked& locked, Outbox& events) {
    return {{free.queue.stream, free.queue.context},
            free.address,
            allocations_.take_entry(free.address, locked, events)};
  }
  void finish(const QueuedFree& free, const Locked& locked, Outbox& events);
  void put_back(const QueuedFree& free, const Locked& locked, Outbox& events) {
    allocations_.put_entry(free.address, free.allocation, locked, events);
  }

  // Keeps a destroyed pool charged until the frees that may be queued for it are done. Returns the bytes that
  // must count as live in it until then.
  Bytes await_frees_into(Pool& pool, const Locked& locked);
  // For a context that has died.
  void forget_frees_of(const Owner& context, const Locked& locked);

  // Refunds what the driver has released of the idle queues' frees. It waits for none of the program's work.
  void settle(const HandlesHeld& held);
  // Has the driver release one queue's frees, if that is idle. No other thread may be using it.
  void settle_before_destruction(Queue queue, const HandlesHeld& held);
  // The same for every queue, after a wait that is bounded because a stream may itself be waiting for the
  // host or for a peer.
  void wait_and_settle(const HandlesHeld& held);

  // For a queue that is destroyed. The driver keeps a plain block for good if its stream goes before a
  // synchronise.
  void drop(Queue queue, const Locked& locked);

  // Before a call that may destroy contexts: pauses the queues that `may_die` accepts, until they are
  // resumed.
  std::vector<PausedQueue> pause(const std::function<bool(CUcontext owner)>& may_die,
                                 const HandlesHeld& held);
  void resume(std::span<const PausedQueue> paused, const Locked& locked);

 private:
  struct State {
    std::vector<Queue> watched;
    std::vector<PausedQueue> paused;
    std::vector<QueuedFree> pending;
  };

  // How far a drain may go.
  struct Effort {
    std::int64_t deadline_ms;
    bool may_synchronise;
  };

  void add_pending(const QueuedFree& free, const Locked& locked);
  std::vector<QueuedFree> take_pending_if(auto is_wanted, const Locked& locked);
  bool is_paused(Queue queue, const Locked& locked) const;
  std::vector<Queue> queues_with_pending_frees();
  bool observe_frees(Queue queue, std::int64_t deadline_ms);
  bool is_released(const QueuedFree& free);
  void drain(Queue queue, Effort effort, const HandlesHeld& held);

  SpinLock& lock_;
  Cuda& cuda_;
  Allocations& allocations_;
  ImplicitMemory& implicit_;
  const Captures& captures_;
  UnderLock<State> state_;
  std::atomic<bool> is_any_pending_ = false;
};

}  // namespace gpuguard
