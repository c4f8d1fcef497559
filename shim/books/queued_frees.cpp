#include "shim/books/queued_frees.h"

#include <thread>

#include "shim/books/addresses.h"
#include "shim/books/contexts.h"
#include "shim/books/estimates.h"

namespace gpuguard {
namespace {

constexpr std::int64_t kLongestWaitMs = 2000;
constexpr std::chrono::microseconds kPollInterval{200};

bool becomes_idle(Queue queue, std::int64_t deadline_ms) {
  const Visit visit(queue.context);
  while (driver().cuStreamQuery(queue.stream) == CUDA_ERROR_NOT_READY) {
    if (coarse_time_ms() >= deadline_ms) return false;
    std::this_thread::sleep_for(kPollInterval);
  }
  // It returns at once, and is what tells the driver that the host has seen the frees complete.
  return driver().cuStreamSynchronize(queue.stream) == CUDA_SUCCESS;
}

// Needs the lock.
void add_pending(const PendingFree& pending) {
  books().pending_frees.push_back(pending);
  books().has_pending_frees = true;
}

// Needs the lock. `end` returns whether it has dealt with a pending free.
void end_pending(auto end) {
  if (std::erase_if(books().pending_frees, end) != 0)
    books().has_pending_frees = !books().pending_frees.empty();
}

// Needs the lock.
bool is_paused(Queue queue) {
  return std::ranges::count(books().paused_queues, queue, &PausedQueue::queue) > 0;
}

// The queued work is taken out first, so that frees which are queued meanwhile are not credited with it.
void drain(Queue queue, std::int64_t deadline_ms) {
  std::vector<PendingFree> taken;
  std::unique_lock locked(books().lock);
  // A queue that was dropped since the caller listed it may have been destroyed.
  if (is_paused(queue) || std::erase(books().freeing_queues, queue) == 0) return;
  std::erase_if(books().pending_frees, [&](const PendingFree& pending) {
    return pending.queue == queue && (taken.push_back(pending), true);
  });
  locked.unlock();

  const bool is_idle = becomes_idle(queue, deadline_ms);

  locked.lock();
  if (is_idle) {
    for (const PendingFree& pending : taken) discard(pending.address, pending.allocation);
  } else {
    watch(queue);
    std::ranges::for_each(taken, add_pending);
  }
  books().has_pending_frees = !books().pending_frees.empty();
}

// Needs the lock. The driver keeps a plain block for good if its stream goes before a synchronise.
void abandon(const PendingFree& pending) {
  Owner& owner = *pending.allocation.owner;
  measure_soon(*owner.card);
  if (is_pooled(pending.allocation.kind)) return discard(pending.address, pending.allocation);
  auto& context = static_cast<Context&>(owner);
  Estimates estimates = context.estimates;
  estimates.abandoned += refund_blocks(pending.address, pending.allocation);
  set_estimates(context, estimates);
}

// Needs the lock.
void drop(Queue queue) {
  std::erase(books().freeing_queues, queue);
  end_pending([&](const PendingFree& pending) { return pending.queue == queue && (abandon(pending), true); });
}

}  // namespace

void watch(Queue queue) {
  auto& queues = books().freeing_queues;
  if (std::ranges::find(queues, queue) == queues.end()) queues.push_back(queue);
}

void queue_free(Queue queue, CUdeviceptr address, Allocation allocation) {
  watch(queue);
  if (allocation.owner == nullptr) return;
  // A live pool's charge follows its reserve, whatever is queued.
  if (is_pooled(allocation.kind) && !static_cast<Pool&>(*allocation.owner).is_destroyed)
    return discard(address, allocation);
  add_pending({queue, address, allocation});
}

void await_frees_into(Pool& pool) {
  // A byte for each queue stands for whatever it holds.
  for (const Queue queue : books().freeing_queues) {
    add_pending({queue, 0, {1, pool.kind, &pool}});
    ++pool.live;
  }
}

void forget_frees_of(const Context& context) {
  end_pending([&](const PendingFree& pending) {
    return pending.allocation.owner == &context && (discard(pending.address, pending.allocation), true);
  });
}

void stop_watching(CUstream stream) {
  if (is_default(stream)) return;  // The driver destroys none of these.
  const std::lock_guard upkeep(books().upkeep);
  settle_pending_frees();
  const Locked locked(books().lock);
  drop({stream, nullptr});
}

PausedQueues::PausedQueues(CUcontext context) : context_(context) {
  const std::lock_guard upkeep(books().upkeep);
  settle_pending_frees();
  std::unique_lock locked(books().lock);
  std::vector<Queue> queues = books().freeing_queues;
  // Another thread's call may have destroyed these already, so they cannot be asked about.
  std::erase_if(queues, is_paused);
  paused_ = books().paused_queues;
  locked.unlock();
  for (const Queue queue : queues) {
    PausedQueue paused{queue, queue.context, -1};
    if (queue.stream != nullptr) driver().cuStreamGetCtx(queue.stream, &paused.owner);
    if (const Visit visit(paused.owner); paused.owner != nullptr) driver().cuCtxGetDevice(&paused.device);
    paused_.push_back(paused);
  }
  std::erase_if(paused_, [&](const PausedQueue& one) {
    return one.owner != context && created_context(one.owner) != nullptr;
  });
  locked.lock();
  books().paused_queues.insert(books().paused_queues.end(), paused_.begin(), paused_.end());
}

PausedQueues::~PausedQueues() {
  const Locked locked(books().lock);
  auto& all = books().paused_queues;
  for (const PausedQueue& paused : paused_)
    all.erase(std::ranges::find(all, paused.queue, &PausedQueue::queue));
}

void PausedQueues::drop_if(auto is_gone) {
  const Locked locked(books().lock);
  for (const PausedQueue& paused : paused_) {
    if (is_gone(paused) || paused.device < 0) drop(paused.queue);
  }
}

void PausedQueues::drop_those_of_context() {
  drop_if([&](const PausedQueue& paused) { return paused.owner == context_; });
}

void PausedQueues::drop_those_of_primary(CUdevice device) {
  drop_if([device](const PausedQueue& paused) { return paused.device == device; });
}

void settle_pending_frees() {
  if (!books().has_pending_frees || books().is_capturing) return;
  std::vector<Queue> queues;
  std::unique_lock locked(books().lock);
  for (const PendingFree& pending : books().pending_frees) {
    if (std::ranges::count(queues, pending.queue) == 0) queues.push_back(pending.queue);
  }
  locked.unlock();
  for (const Queue queue : queues) drain(queue, 0);
}

void wait_for_frees() {
  std::unique_lock locked(books().lock);
  const std::vector<Queue> queues = books().freeing_queues;
  locked.unlock();
  const std::int64_t deadline_ms = coarse_time_ms() + kLongestWaitMs;
  for (const Queue queue : queues) drain(queue, deadline_ms);
}

}  // namespace gpuguard
