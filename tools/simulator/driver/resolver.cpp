#include <algorithm>

#include "tools/simulator/driver/state.h"
#include "tools/simulator/entry_points.h"

using namespace gpusim;

extern "C" {

CUresult cuGetProcAddress_v2(const char* base, void** function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult* status) {
  if (const int fault = injected_fault(__func__)) return static_cast<CUresult>(fault);
  if (base == nullptr || function == nullptr || version > machine().cuda_version)
    return CUDA_ERROR_INVALID_VALUE;
  const bool wants_per_thread = (flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) != 0;
  const auto forms = std::ranges::equal_range(entry_points(), std::string_view(base), {}, &EntryPoint::base);
  const bool is_per_thread = wants_per_thread && std::ranges::any_of(forms, &EntryPoint::is_per_thread);
  *function = nullptr;
  for (const EntryPoint& form : forms) {
    if (form.version <= version && form.is_per_thread == is_per_thread)
      *function = reinterpret_cast<void*>(form.function);
  }
  if (status != nullptr) {
    *status =
        forms.empty() ? CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND : CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
    if (*function != nullptr) *status = CU_GET_PROC_ADDRESS_SUCCESS;
  }
  return CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char* base, void** function, int version, cuuint64_t flags) {
  const CUresult result = cuGetProcAddress_v2(base, function, version, flags, nullptr);
  return result == CUDA_SUCCESS && *function == nullptr ? CUDA_ERROR_NOT_FOUND : result;
}

}  // extern "C"
