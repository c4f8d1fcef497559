// Streams are watched so that our own calls never touch one that is capturing or destroyed.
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

CUresult destroy_stream(auto real, CUstream stream) {
  expect_late_memory();
  stop_watching(stream);
  forget_capture(stream);
  return real(stream);
}

}  // namespace gpuguard::hooks
