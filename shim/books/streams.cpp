#include "shim/books/streams.h"

#include "shim/books/meter.h"

namespace gpuguard {
namespace {

// Each thread has its own per-thread stream, under one handle.
const void* capture_key(CUstream stream) {
  return stream == CU_STREAM_PER_THREAD ? static_cast<const void*>(&active_hooks) : stream;
}

}  // namespace

Context* context_of(CUstream stream) {
  CUcontext handle = nullptr;
  return driver().cuStreamGetCtx(stream, &handle) == CUDA_SUCCESS ? context_of(handle) : current_context();
}

void count_new_stream() {
  const Locked locked(books().lock);
  if (std::exchange(books().streams_destroyed, minus(books().streams_destroyed, 1)) != 0) return;
  for (Card* card = books().cards; card != nullptr; card = card->next) measure_soon(*card);
}

void count_destroyed_stream() {
  const Locked locked(books().lock);
  ++books().streams_destroyed;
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

void forget_capture(CUstream stream) {
  if (!books().is_capturing) return;
  const Locked locked(books().lock);
  books().captures.erase(stream);
  books().is_capturing = !books().captures.empty();
}

}  // namespace gpuguard
