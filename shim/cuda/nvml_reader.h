// The NVML calls that gpuguard makes for itself. NVML may be absent, and any answer may be missing.
#pragma once

#include <nvml.h>

#include <optional>
#include <string>
#include <vector>

#include "policy/memory/implicit_memory.h"
#include "policy/settings/limit.h"
#include "shim/cuda/counted_copy.h"
#include "shim/system/libraries.h"

namespace gpuguard {

class NvmlCalls {
  Library library_ = Library::load("libnvidia-ml.so.1", counted_namespace(Api::nvml));

 public:
#define OWN_CALL(name) \
  Optional<decltype(::name), NVML_ERROR_FUNCTION_NOT_FOUND> name { library_, #name }
  OWN_CALL(nvmlDeviceGetComputeRunningProcesses);
  OWN_CALL(nvmlDeviceGetComputeRunningProcesses_v3);
  OWN_CALL(nvmlDeviceGetCount_v2);
  OWN_CALL(nvmlDeviceGetDeviceHandleFromMigDeviceHandle);
  OWN_CALL(nvmlDeviceGetHandleByIndex_v2);
  OWN_CALL(nvmlDeviceGetHandleByUUID);
  OWN_CALL(nvmlDeviceGetIndex);
  OWN_CALL(nvmlDeviceGetMemoryInfo);
  OWN_CALL(nvmlDeviceGetMemoryInfo_v2);
  OWN_CALL(nvmlDeviceGetMigDeviceHandleByIndex);
  OWN_CALL(nvmlDeviceGetUUID);
  OWN_CALL(nvmlInit_v2);
#undef OWN_CALL

  // A MIG instance has its card's. -1 if NVML does not say.
  [[nodiscard]] int index_of(nvmlDevice_t device) const;
  // Empty if NVML does not say.
  [[nodiscard]] std::string uuid_of(nvmlDevice_t device) const;
};

// Holds NVML open for good, so the program's own nvmlShutdown does not end our measurements.
class NvmlReader {
 public:
  explicit NvmlReader(const NvmlCalls& calls);

  [[nodiscard]] std::optional<std::vector<ProcessUse>> processes(const std::string& uuid) const;
  [[nodiscard]] std::optional<Bytes> free_memory(const std::string& uuid) const;

  [[nodiscard]] int index(const std::string& uuid) const;
  // Every card and MIG instance, with its index for an ordinal.
  [[nodiscard]] std::vector<CardName> cards() const;

 private:
  [[nodiscard]] nvmlDevice_t device(const std::string& uuid) const;

  const NvmlCalls& calls_;
  bool is_started_;
};

}  // namespace gpuguard
