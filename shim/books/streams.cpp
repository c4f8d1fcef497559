#include "shim/books/streams.h"

#include <thread>

#include "shim/books/meter.h"

namespace gpuguard {
namespace {

constexpr std::int64_t kLongestWaitMs = 2000;
constexpr std::chrono::microseconds kPollInterval{200};

// Each thread has its own per-thread stream, under one handle.
const void* capture_key(CUstream stream) {
  return stream == CU_STREAM_PER_THREAD ? static_cast<const void*>(&active_hooks) : stream;
}

bool becomes_idle(CUstream stream, std::int64_t deadline_ms) {
  CUresult state = driver().cuStreamQuery(stream);
  for (; state == CUDA_ERROR_NOT_READY; state = driver().cuStreamQuery(stream)) {
    if (coarse_time_ms() >= deadline_ms) return false;
    std::this_thread::sleep_for(kPollInterval);
  }
  // It returns at once, and is what tells the driver that the host has seen the frees complete.
  return driver().cuStreamSynchronize(stream) == CUDA_SUCCESS;
}

// Needs the lock.
void credit_pending_frees(auto is_done) {
  std::erase_if(books().pending_frees, [&](const PendingFree& pending) {
    if (!is_done(pending.stream)) return false;
    pending.refund();
    measure_soon(*pending.card);
    return true;
  });
  books().has_pending_frees = !books().pending_frees.empty();
}

// The queued work is taken out first, so that frees which are queued meanwhile are not credited with it.
void drain(CUstream stream, std::int64_t deadline_ms) {
  std::vector<PendingFree> taken;
  std::unique_lock locked(books().lock);
  std::erase(books().freeing_streams, stream);
  std::erase_if(books().pending_frees, [&](const PendingFree& pending) {
    return pending.stream == stream && (taken.push_back(pending), true);
  });
  locked.unlock();

  const bool is_idle = becomes_idle(stream, deadline_ms);

  locked.lock();
  if (is_idle) {
    for (const PendingFree& pending : taken) pending.refund();
  } else {
    watch_stream(stream);
    books().pending_frees.insert(books().pending_frees.end(), taken.begin(), taken.end());
  }
  books().has_pending_frees = !books().pending_frees.empty();
}

}  // namespace

Context* context_of(CUstream stream) {
  CUcontext handle = nullptr;
  return driver().cuStreamGetCtx(stream, &handle) == CUDA_SUCCESS ? context_of(handle) : current_context();
}

bool is_capturing(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  return driver().cuStreamIsCapturing(stream, &status) == CUDA_SUCCESS &&
         status != CU_STREAM_CAPTURE_STATUS_NONE;
}

void note_capture_state(CUstream stream, const Context* context) {
  const bool is_open = is_capturing(stream);
  const Locked locked(books().lock);
  if (is_open) {
    books().captures[capture_key(stream)] = context;
  } else {
    books().captures.erase(capture_key(stream));
  }
  books().is_capturing = !books().captures.empty();
}

void forget_captures_of(const Context& context) {
  const Locked locked(books().lock);
  std::erase_if(books().captures, [&](const auto& capture) { return capture.second == &context; });
  books().is_capturing = !books().captures.empty();
}

void watch_stream(CUstream stream) {
  auto& streams = books().freeing_streams;
  stream = reachable(stream);
  if (std::ranges::find(streams, stream) == streams.end()) streams.push_back(stream);
}

void stop_watching(CUstream stream) {
  const std::lock_guard upkeep(books().upkeep);
  const Locked locked(books().lock);
  std::erase(books().freeing_streams, stream);
  credit_pending_frees([&](CUstream pending) { return pending == stream; });
  books().captures.erase(stream);
  books().is_capturing = !books().captures.empty();
}

void stop_watching_streams() {
  const std::lock_guard upkeep(books().upkeep);
  const Locked locked(books().lock);
  books().freeing_streams.clear();
  credit_pending_frees([](CUstream) { return true; });
}

void settle_pending_frees() {
  if (!books().has_pending_frees || books().is_capturing) return;
  std::vector<CUstream> streams;
  std::unique_lock locked(books().lock);
  for (const PendingFree& pending : books().pending_frees) {
    if (std::ranges::count(streams, pending.stream) == 0) streams.push_back(pending.stream);
  }
  locked.unlock();
  for (CUstream stream : streams) drain(stream, 0);
}

void wait_for_frees() {
  std::unique_lock locked(books().lock);
  const std::vector<CUstream> streams = books().freeing_streams;
  locked.unlock();
  const std::int64_t deadline_ms = coarse_time_ms() + kLongestWaitMs;
  for (CUstream stream : streams) drain(stream, deadline_ms);
}

}  // namespace gpuguard
