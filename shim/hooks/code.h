// Calls that change a context's implicit memory: loading code, and its stack and heap limits.
#pragma once

#include "shim/books/estimates.h"

namespace gpuguard::hooks {

CUresult load_code(auto real, auto... args) {
  ImplicitChange change;
  const CUresult result = real(args...);
  if (result == CUDA_SUCCESS) change.code_loaded();
  return result;
}

CUresult unload_code(auto real, auto code) {
  ImplicitChange change;
  const CUresult result = real(code);
  if (result == CUDA_SUCCESS) change.code_unloaded();
  return result;
}

CUresult look_up_kernel(auto real, auto... args) {
  expect_late_memory();
  return real(args...);
}

CUresult set_context_limit(auto real, CUlimit limit, std::size_t value) {
  ImplicitChange change;
  const CUresult result = real(limit, value);
  if (result == CUDA_SUCCESS) change.limit_set(limit, value);
  return result;
}

}  // namespace gpuguard::hooks
