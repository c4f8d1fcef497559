#include "shim/tracking/queued_frees.h"

#include <thread>

namespace gpuguard {
namespace {

constexpr std::int64_t kLongestWaitMs = 2000;
constexpr std::chrono::microseconds kPollInterval{200};

}  // namespace

void QueuedFrees::watch(Queue queue, const Locked& locked) {
  auto& watched = state_[locked].watched;
  if (std::ranges::find(watched, queue) == watched.end()) watched.push_back(queue);
}

void QueuedFrees::add_pending(const QueuedFree& free, const Locked& locked) {
  state_[locked].pending.push_back(free);
  is_any_pending_ = true;
}

// It leaves is_any_pending set, since the memory is still charged.
std::vector<QueuedFree> QueuedFrees::take_pending_if(auto is_wanted, const Locked& locked) {
  std::vector<QueuedFree> taken;
  std::ranges::copy_if(state_[locked].pending, std::back_inserter(taken), is_wanted);
  std::erase_if(state_[locked].pending, is_wanted);
  return taken;
}

void QueuedFrees::finish(const QueuedFree& free, const Locked& locked, Outbox& /*events*/) {
  watch(free.queue, locked);
  const auto [size, kind, owner] = free.allocation;
  if (owner == nullptr) return;
  // A live pool's charge follows its reserve, whatever is queued.
  if (is_pooled(kind) && !static_cast<Pool&>(*owner).is_destroyed(locked))
    return allocations_.discard(free.address, free.allocation, locked);
  add_pending(free, locked);
}

// A byte for each queue stands for whatever it holds.
Bytes QueuedFrees::await_frees_into(Pool& pool, const Locked& locked) {
  for (const Queue queue : state_[locked].watched) add_pending({queue, 0, {1, pool.kind, &pool}}, locked);
  return state_[locked].watched.size();
}

void QueuedFrees::forget_frees_of(const Owner& context, const Locked& locked) {
  const auto taken =
      take_pending_if([&](const QueuedFree& free) { return free.allocation.owner == &context; }, locked);
  for (const QueuedFree& free : taken) allocations_.discard(free.address, free.allocation, locked);
  if (!taken.empty()) is_any_pending_ = !state_[locked].pending.empty();
}

void QueuedFrees::drop(Queue queue, const Locked& locked) {
  std::erase(state_[locked].watched, queue);
  const auto taken = take_pending_if([&](const QueuedFree& free) { return free.queue == queue; }, locked);
  for (const QueuedFree& free : taken) {
    Owner& owner = *free.allocation.owner;
    owner.card->measure_soon();
    if (is_pooled(free.allocation.kind)) {
      allocations_.discard(free.address, free.allocation, locked);
      continue;
    }
    const Bytes kept = allocations_.refund_blocks(free.address, free.allocation, locked);
    implicit_.update(static_cast<Context&>(owner), locked, [&](Estimates& own) { own.abandoned += kept; });
  }
  if (!taken.empty()) is_any_pending_ = !state_[locked].pending.empty();
}

bool QueuedFrees::is_paused(Queue queue, const Locked& locked) const {
  return std::ranges::count(state_[locked].paused, queue, &PausedQueue::queue) > 0;
}

bool QueuedFrees::becomes_idle(Queue queue, std::int64_t deadline_ms) {
  const CurrentContext current(cuda_, queue.context);
  while (cuda_.driver().cuStreamQuery(queue.stream) == CUDA_ERROR_NOT_READY) {
    if (coarse_time_ms() >= deadline_ms) return false;
    std::this_thread::sleep_for(kPollInterval);
  }
  // This tells the driver that the host has seen the frees complete. It returns at once, unless another
  // thread has just queued more work.
  return cuda_.driver().cuStreamSynchronize(queue.stream) == CUDA_SUCCESS;
}

// The queued frees are taken out first, so that those which are queued meanwhile are not credited with them.
void QueuedFrees::drain(Queue queue, std::int64_t deadline_ms, const HandlesHeld& /*held*/) {
  std::vector<QueuedFree> taken;
  {
    const Locked locked(lock_);
    // A queue that was dropped since the caller listed it may have been destroyed.
    if (is_paused(queue, locked) || std::erase(state_[locked].watched, queue) == 0) return;
    taken = take_pending_if([&](const QueuedFree& free) { return free.queue == queue; }, locked);
  }
  const bool is_idle = becomes_idle(queue, deadline_ms);
  const Locked locked(lock_);
  if (!is_idle) watch(queue, locked);
  for (const QueuedFree& free : taken)
    is_idle ? allocations_.discard(free.address, free.allocation, locked) : add_pending(free, locked);
  is_any_pending_ = !state_[locked].pending.empty();
}

void QueuedFrees::settle(const HandlesHeld& held) {
  if (!is_any_pending_ || captures_.is_any_open()) return;
  std::vector<Queue> queues;
  for (const Locked locked(lock_); const QueuedFree& free : state_[locked].pending) {
    if (std::ranges::count(queues, free.queue) == 0) queues.push_back(free.queue);
  }
  for (const Queue queue : queues) drain(queue, 0, held);
}

void QueuedFrees::wait_and_settle(const HandlesHeld& held) {
  if (captures_.is_any_open()) return;
  const std::vector<Queue> queues = state_[Locked(lock_)].watched;
  const std::int64_t deadline_ms = coarse_time_ms() + kLongestWaitMs;
  for (const Queue queue : queues) drain(queue, deadline_ms, held);
}

std::vector<PausedQueue> QueuedFrees::pause(const std::function<bool(CUcontext owner)>& may_die,
                                            const HandlesHeld& held) {
  settle(held);
  std::vector<Queue> queues;
  std::vector<PausedQueue> paused;
  {
    const Locked locked(lock_);
    // Another thread's call may have destroyed the paused ones already, so they cannot be asked about.
    paused = state_[locked].paused;
    std::ranges::copy_if(state_[locked].watched, std::back_inserter(queues),
                         [&](Queue queue) { return !is_paused(queue, locked); });
  }
  for (const Queue queue : queues) {
    PausedQueue& one = paused.emplace_back(PausedQueue{queue, queue.context, -1});
    if (queue.stream != nullptr) cuda_.driver().cuStreamGetCtx(queue.stream, &one.owner);
    if (const CurrentContext current(cuda_, one.owner); one.owner != nullptr)
      cuda_.driver().cuCtxGetDevice(&one.device);
  }
  std::erase_if(paused, [&](const PausedQueue& one) { return !may_die(one.owner); });
  const Locked locked(lock_);
  std::ranges::copy(paused, std::back_inserter(state_[locked].paused));
  return paused;
}

void QueuedFrees::resume(std::span<const PausedQueue> paused, const Locked& locked) {
  auto& all = state_[locked].paused;
  for (const PausedQueue& one : paused) all.erase(std::ranges::find(all, one.queue, &PausedQueue::queue));
}

}  // namespace gpuguard
