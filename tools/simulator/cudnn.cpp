// A cuDNN 9 whose handles cost device memory: a process's first loads the kernels, and each has a workspace.
#include <atomic>

#include "tools/simulator/driver_client.h"
#include "tools/simulator/faults.h"
#include "tools/simulator/machine.h"

namespace {

constexpr int kNotInitialized = 1001;
constexpr int kBadParameter = 2000;
constexpr int kInternalError = 4000;
constexpr gpusim::Size kWorkspace = 8 * gpusim::kMiB;

std::atomic<bool> has_kernels = false;

bool enter_context() {
  CUcontext context = nullptr;
  if (DRIVER(cuInit, 2000, 0U) != CUDA_SUCCESS || DRIVER(cuCtxGetCurrent, 4000, &context) != CUDA_SUCCESS)
    return false;
  return context != nullptr || (DRIVER(cuDevicePrimaryCtxRetain, 7000, &context, 0) == CUDA_SUCCESS &&
                                DRIVER(cuCtxSetCurrent, 4000, context) == CUDA_SUCCESS);
}

int version() {
  return static_cast<int>(gpusim::parse_size(gpusim::setting("GPUSIM_CUDNN_VERSION", "91900")));
}

}  // namespace

extern "C" {

int cudnnCreate(CUdeviceptr* handle) {
  if (const int fault = gpusim::injected_fault(__func__)) return fault;
  if (handle == nullptr) return kBadParameter;
  if (!enter_context()) return kNotInitialized;
  CUdeviceptr kernels = 0;
  CUstream stream = reinterpret_cast<CUstream>(-1);  // NOLINT(*int-to-ptr)
  if (!has_kernels)
    has_kernels = DRIVER(cuMemAlloc, 3020, &kernels, gpusim::machine().cudnn_cost) == CUDA_SUCCESS;
  const bool is_made = has_kernels && DRIVER(cuStreamCreate, 2000, &stream, 0U) == CUDA_SUCCESS &&
                       DRIVER(cuMemAlloc, 3020, handle, kWorkspace) == CUDA_SUCCESS;
  // The real one too destroys a stream that it has not made.
  DRIVER(cuStreamDestroy, 4000, stream);
  return is_made ? 0 : kInternalError;
}

int cudnnDestroy(CUdeviceptr handle) {
  return DRIVER(cuMemFree, 3020, handle) == CUDA_SUCCESS ? 0 : kBadParameter;
}

std::size_t cudnnGetVersion() { return static_cast<std::size_t>(version()); }

int cudnnGetProperty(int property, int* value) {
  const int major_unit = version() < 90000 ? 1000 : 10000;
  const std::array parts{version() / major_unit, version() % major_unit / 100, version() % 100};
  if (property < 0 || property > 2) return kBadParameter;
  *value = parts[property];
  return 0;
}

const char* cudnnGetErrorString(int status) {
  switch (status) {  // clang-format off
    case 0: return "CUDNN_STATUS_SUCCESS";
    case kNotInitialized: return "CUDNN_STATUS_NOT_INITIALIZED";
    case kBadParameter: return "CUDNN_STATUS_BAD_PARAM";
    case kInternalError: return "CUDNN_STATUS_INTERNAL_ERROR";
    default: return "CUDNN_UNKNOWN_STATUS";
  }  // clang-format on
}

}  // extern "C"
