#include "shim/cuda/error_names.h"

#include "shim/system/libraries.h"

namespace gpuguard {
namespace {

const char* driver_error(int code) {
  switch (code) {
#include "driver_error_names.inc"
    default:
      return nullptr;
  }
}

// cuBLAS can name its own codes only from 11.4.2 on, and has never changed them.
const char* cublas_error(int code) {
  switch (code) {  // clang-format off
    case 0: return "CUBLAS_STATUS_SUCCESS";
    case 1: return "CUBLAS_STATUS_NOT_INITIALIZED";
    case 3: return "CUBLAS_STATUS_ALLOC_FAILED";
    case 7: return "CUBLAS_STATUS_INVALID_VALUE";
    case 8: return "CUBLAS_STATUS_ARCH_MISMATCH";
    case 11: return "CUBLAS_STATUS_MAPPING_ERROR";
    case 13: return "CUBLAS_STATUS_EXECUTION_FAILED";
    case 14: return "CUBLAS_STATUS_INTERNAL_ERROR";
    case 15: return "CUBLAS_STATUS_NOT_SUPPORTED";
    case 16: return "CUBLAS_STATUS_LICENSE_ERROR";
    default: return nullptr;
  }  // clang-format on
}

constexpr std::array kCusolverErrors{"CUSOLVER_STATUS_SUCCESS",          "CUSOLVER_STATUS_NOT_INITIALIZED",
                                     "CUSOLVER_STATUS_ALLOC_FAILED",     "CUSOLVER_STATUS_INVALID_VALUE",
                                     "CUSOLVER_STATUS_ARCH_MISMATCH",    "CUSOLVER_STATUS_MAPPING_ERROR",
                                     "CUSOLVER_STATUS_EXECUTION_FAILED", "CUSOLVER_STATUS_INTERNAL_ERROR"};

const char* ask_library(const void* real, const char* function, int code) {
  auto* name_of = Library::holding(real).function<const char*(int)>(function);
  return name_of != nullptr ? name_of(code) : nullptr;
}

const char* known_name(Api api, const void* real, int code) {
  switch (api) {
    case Api::driver:
      return driver_error(code);
    case Api::nvml:
      return ask_library(real, "nvmlErrorString", code);
    case Api::cudnn:  // It renumbered its codes in version 9.
      return ask_library(real, "cudnnGetErrorString", code);
    case Api::cublas:
    case Api::cublas_lt:
      return cublas_error(code);
    case Api::cusolver:
      return code >= 0 && code < std::ssize(kCusolverErrors) ? kCusolverErrors[code] : nullptr;
    case Api::cusparse:
      return ask_library(real, "cusparseGetErrorName", code);
  }
  return nullptr;
}

}  // namespace

std::string error_name(Api api, const void* real, int code) {
  const char* name = known_name(api, real, code);
  return name != nullptr ? name : "(unknown code)";
}

}  // namespace gpuguard
