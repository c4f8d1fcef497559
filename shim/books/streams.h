// Streams, and their captures, which our own calls must not break.
#pragma once

#include "shim/books/cards.h"
#include "shim/loader/hook.h"

namespace gpuguard {

// The stream as our own calls must name it: to a _ptsz function, 0 is the per-thread stream.
inline CUstream meant_by(CUstream stream) {
  const bool is_per_thread = stream == nullptr && active_hook(Api::driver)->flavour == Flavour::per_thread;
  return is_per_thread ? CU_STREAM_PER_THREAD : stream;
}

// Null if the driver does not accept the stream.
Context* context_of(CUstream stream);

// PyTorch makes 128 streams at once, so more than ever before has the next hook measure. A program that keeps
// replacing its streams is spared that.
void count_new_stream();
void count_destroyed_stream();

bool is_capturing(CUstream stream);

// Lets this thread make calls that a capture in global mode would count as unsafe.
class RelaxedCapture {
 public:
  RelaxedCapture() : is_swapped_(driver().cuThreadExchangeStreamCaptureMode(&mode_) == CUDA_SUCCESS) {}
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() {
    if (is_swapped_) driver().cuThreadExchangeStreamCaptureMode(&mode_);
  }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  bool is_swapped_;
};

// Needs the upkeep mutex. After a call that may have begun or ended a capture.
void note_capture_state(CUstream stream, const Context* context);
void forget_captures_of(const Context& context);
void forget_capture(CUstream stream);

}  // namespace gpuguard
