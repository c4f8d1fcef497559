// Streams cost a little memory, and our own calls must never touch one that is capturing or destroyed.
#pragma once

#include "shim/books/estimates.h"
#include "shim/books/queued_frees.h"
#include "shim/books/streams.h"

namespace gpuguard::hooks {

// Ending a capture can fail and still end it, so the stream is asked either way.
CUresult change_capture(auto real, CUstream stream, auto... rest) {
  const Context* context = current_context();
  const std::lock_guard upkeep(books().upkeep);
  const CUresult result = real(stream, rest...);
  note_capture_state(meant_by(stream), context);
  return result;
}

CUresult create_stream(auto real, CUstream* stream, auto... options) {
  expect_late_memory();
  const CUresult result = real(stream, options...);
  if (result == CUDA_SUCCESS) count_new_stream();
  return result;
}

CUresult destroy_stream(auto real, CUstream stream) {
  expect_late_memory();
  stop_watching(stream);
  forget_capture(stream);
  const CUresult result = real(stream);
  if (result == CUDA_SUCCESS) count_destroyed_stream();
  return result;
}

}  // namespace gpuguard::hooks
