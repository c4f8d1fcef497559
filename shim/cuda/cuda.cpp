#include "shim/cuda/cuda.h"

#include <fmt/format.h>

#include "shim/cuda/counted_copy.h"
#include "shim/cuda/own_calls.h"

namespace gpuguard {
namespace {

// Under a profiler, the name may lead back to us.
Library loaded_driver() {
  const Lmid_t home = counted_namespace(Api::driver);
  if (Library::already_loaded("libcuda.so.1", home).find("cuInit") != nullptr)
    return Library::already_loaded("libcuda.so.1", home);
  return Library::holding(any_definition("cuInit"));
}

// With these codes the program's own call is bound to fail too, and so takes no memory.
bool dooms_the_call(CUresult code) {
  return code == CUDA_ERROR_INVALID_DEVICE || code == CUDA_ERROR_NOT_INITIALIZED ||
         code == CUDA_ERROR_DEINITIALIZED || code == CUDA_ERROR_INVALID_CONTEXT ||
         code == CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

}  // namespace

Driver::Driver(Source source) : library_(source == kLoaded ? loaded_driver() : Library::load("")) {}

bool answered(CUresult code) {
  if (code != CUDA_SUCCESS && !dooms_the_call(code)) throw OwnCallFailed(code);
  return code == CUDA_SUCCESS;
}

std::unique_ptr<NvmlCalls> Cuda::load_nvml() {
  Library library = Library::load(kNvmlLibrary, counted_namespace(Api::nvml));
  auto calls = std::make_unique<NvmlCalls>([&](const char* name) { return library.function<void>(name); });
  library.pin();
  return calls;
}

std::optional<Bytes> Cuda::free_memory(const std::string& uuid) {
  const NvmlReader& reader = nvml();
  const OwnCalls own(Api::nvml);
  return reader.free_memory(uuid);
}

std::string Cuda::uuid_of(CUdevice device) {
  CUuuid uuid{};
  // Only the second form tells MIG instances apart. Drivers before 9.2 have neither.
  if (driver().cuDeviceGetUuid_v2(&uuid, device) != CUDA_SUCCESS &&
      driver().cuDeviceGetUuid(&uuid, device) != CUDA_SUCCESS) {
    return "";
  }
  return uuid_text(uuid.bytes);
}

Bytes Cuda::attribute_of(CUdevice device, CUdevice_attribute attribute) {
  int value = 0;
  return driver().cuDeviceGetAttribute(&value, attribute, device) == CUDA_SUCCESS ? static_cast<Bytes>(value)
                                                                                  : 0;
}

std::optional<CardFacts> Cuda::facts_of(CUdevice device) {
  std::size_t total = 0;
  if (!answered(driver().cuDeviceTotalMem_v2(&total, device))) return std::nullopt;
  CardName name{device, uuid_of(device)};
  return CardFacts{
      .name = std::move(name),
      .total = total,
      .resident_threads = attribute_of(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) *
                          attribute_of(device, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR),
      .is_integrated = attribute_of(device, CU_DEVICE_ATTRIBUTE_INTEGRATED) != 0,
      .can_page = attribute_of(device, CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS) != 0};
}

bool Cuda::is_current(CUdevice device) {
  CUdevice current = -1;
  return current_handle() != nullptr && driver().cuCtxGetDevice(&current) == CUDA_SUCCESS &&
         current == device;
}

std::optional<MemoryFigures> Cuda::real_figures(CUdevice device) {
  std::size_t free = 0;
  std::size_t total = 0;
  if (!is_current(device) || driver().cuMemGetInfo_v2(&free, &total) != CUDA_SUCCESS) return std::nullopt;
  return MemoryFigures{free, total};
}

Bytes Cuda::stack_size() {
  std::size_t size = 0;
  return driver().cuCtxGetLimit(&size, CU_LIMIT_STACK_SIZE) == CUDA_SUCCESS ? size : 0;
}

bool Cuda::is_capturing(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  return driver().cuStreamIsCapturing(stream, &status) == CUDA_SUCCESS &&
         status != CU_STREAM_CAPTURE_STATUS_NONE;
}

}  // namespace gpuguard
