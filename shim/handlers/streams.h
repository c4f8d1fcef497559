// Streams cost a little memory, and our own calls must never touch one that is capturing or destroyed.
#pragma once

#include "shim/handlers/code.h"
#include "shim/session/session.h"

namespace gpuguard::hooks {

// The stream as our own calls must name it: to a _ptsz function, 0 is the per-thread stream.
inline CUstream meant_by(const Call& call, CUstream stream) {
  return stream == nullptr && call.hook.flavour == Flavour::per_thread ? CU_STREAM_PER_THREAD : stream;
}

// Ending a capture can fail and still end it, so the stream is asked either way.
CUresult change_capture(const Call& call, auto real, CUstream stream, auto... rest) {
  Tracking& tracking = call.tracking;
  const Context* context = find_or_adopt_current(tracking, call.events);
  const HandlesHeld held(tracking.handles);
  const CUresult result = real(stream, rest...);
  const bool is_open = tracking.cuda.is_capturing(meant_by(call, stream));
  tracking.captures.set(meant_by(call, stream), is_open, context, Locked(tracking.lock));
  return result;
}

CUresult create_stream(const Call& call, auto real, CUstream* stream, auto... options) {
  expect_deferred_memory(call);
  const CUresult result = real(stream, options...);
  if (result == CUDA_SUCCESS) call.tracking.meter.count_new_stream();
  return result;
}

CUresult destroy_stream(const Call& call, auto real, CUstream stream) {
  if (is_default(stream)) return real(stream);  // The driver destroys none of these.
  Tracking& tracking = call.tracking;
  expect_deferred_memory(call);
  {
    const HandlesHeld held(tracking.handles);
    tracking.queued_frees.settle_before_destruction({stream, nullptr}, held);
    const Locked locked(tracking.lock);
    tracking.queued_frees.drop({stream, nullptr}, locked);
    if (tracking.captures.is_any_open()) tracking.captures.set(stream, false, nullptr, locked);
  }
  const CUresult result = real(stream);
  if (result == CUDA_SUCCESS) tracking.meter.count_destroyed_stream();
  return result;
}

}  // namespace gpuguard::hooks
