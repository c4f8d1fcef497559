#include <dlfcn.h>
#include <nvml.h>

#include <algorithm>
#include <array>
#include <memory>

#include "diagnosis/facts/nvml_processes.h"
#include "diagnosis/probes/probes.h"

// Calls a function that this NVML may lack.
#define NVML(name, ...) library.call<decltype(name)>(#name, __VA_ARGS__)

namespace gpuguard::diagnosis {
namespace {

struct NvmlLibrary {
  template <class Function>
  nvmlReturn_t call(const char* name, auto... args) const {
    auto* function = reinterpret_cast<Function*>(loader.find(handle, name));
    return function != nullptr ? function(args...) : NVML_ERROR_FUNCTION_NOT_FOUND;
  }

  const Loader& loader;
  void* handle;
};

bool has_mig_without_instance(const NvmlLibrary& library, nvmlDevice_t device) {
  unsigned mode = 0;
  unsigned pending = 0;
  if (NVML(nvmlDeviceGetMigMode, device, &mode, &pending) != NVML_SUCCESS || mode != NVML_DEVICE_MIG_ENABLE)
    return false;
  nvmlDevice_t instance = nullptr;
  for (unsigned index = 0; index < 8; ++index) {
    if (NVML(nvmlDeviceGetMigDeviceHandleByIndex, device, index, &instance) == NVML_SUCCESS) return false;
  }
  return true;
}

bool is_unlicensed_vgpu(const NvmlLibrary& library, nvmlDevice_t device) {
  nvmlGpuVirtualizationMode_t mode{};
  const auto licences = std::make_unique<nvmlGridLicensableFeatures_t>();
  if (NVML(nvmlDeviceGetVirtualizationMode, device, &mode) != NVML_SUCCESS ||
      mode != NVML_GPU_VIRTUALIZATION_MODE_VGPU ||
      NVML(nvmlDeviceGetGridLicensableFeatures_v4, device, licences.get()) != NVML_SUCCESS) {
    return false;
  }
  return std::ranges::none_of(licences->gridLicensableFeatures,
                              [](const auto& feature) { return feature.featureState != 0; });
}

bool has_uncorrected_errors(const NvmlLibrary& library, nvmlDevice_t device) {
  unsigned long long errors = 0;
  nvmlEnableState_t retirement = NVML_FEATURE_DISABLED;
  std::array<unsigned, 4> rows{};  // corrected, uncorrected, pending, failed
  NVML(nvmlDeviceGetTotalEccErrors, device, NVML_MEMORY_ERROR_TYPE_UNCORRECTED, NVML_VOLATILE_ECC, &errors);
  NVML(nvmlDeviceGetRetiredPagesPendingStatus, device, &retirement);
  NVML(nvmlDeviceGetRemappedRows, device, &rows[0], &rows[1], &rows[2], &rows[3]);
  return errors != 0 || retirement == NVML_FEATURE_ENABLED || rows[2] != 0 || rows[3] != 0;
}

std::vector<ProcessUse> processes_on(const NvmlLibrary& library, nvmlDevice_t device) {
  const auto form = [&](const char* name) {
    return [&, name](auto... args) { return library.call<nvmlReturn_t(decltype(args)...)>(name, args...); };
  };
  auto processes = list_processes(form("nvmlDeviceGetComputeRunningProcesses"),
                                  form("nvmlDeviceGetComputeRunningProcesses_v3"), device)
                       .value_or(std::vector<ProcessUse>{});
  for (ProcessUse& process : processes) {
    if (process.used == kUnlimited) process.used = 0;
  }
  return processes;
}

NvmlCard read_card(const NvmlLibrary& library, unsigned index) {
  NvmlCard card;
  nvmlDevice_t device = nullptr;
  const nvmlReturn_t found = NVML(nvmlDeviceGetHandleByIndex_v2, index, &device);
  card.is_lost = found == NVML_ERROR_GPU_IS_LOST;
  if (found != NVML_SUCCESS) return card;

  std::array<char, 96> name{};
  std::array<char, 96> uuid{};
  NVML(nvmlDeviceGetName, device, name.data(), 96U);
  NVML(nvmlDeviceGetUUID, device, uuid.data(), 96U);
  card.name = name.data();
  card.uuid = uuid.data();
  if (nvmlMemory_t memory{}; NVML(nvmlDeviceGetMemoryInfo, device, &memory) == NVML_SUCCESS) {
    card.memory = {memory.free, memory.total};
  }
  nvmlMemory_v2_t detailed{};
  detailed.version = nvmlMemory_v2;
  if (NVML(nvmlDeviceGetMemoryInfo_v2, device, &detailed) == NVML_SUCCESS) card.reserved = detailed.reserved;
  card.processes = processes_on(library, device);
  nvmlComputeMode_t mode = NVML_COMPUTEMODE_DEFAULT;
  NVML(nvmlDeviceGetComputeMode, device, &mode);
  card.is_prohibited = mode == NVML_COMPUTEMODE_PROHIBITED;
  card.is_exclusive = mode != NVML_COMPUTEMODE_DEFAULT && !card.is_prohibited;
  card.has_mig_without_instance = has_mig_without_instance(library, device);
  card.is_unlicensed_vgpu = is_unlicensed_vgpu(library, device);
  card.has_uncorrected_errors = has_uncorrected_errors(library, device);
  nvmlGpuFabricInfo_t fabric{};
  library.call<nvmlReturn_t(nvmlDevice_t, nvmlGpuFabricInfo_t*)>("nvmlDeviceGetGpuFabricInfo", device,
                                                                 &fabric);
  card.is_fabric_pending = fabric.state == NVML_GPU_FABRIC_STATE_IN_PROGRESS;
  return card;
}

}  // namespace

Nvml probe_nvml(const Loader& loader) {
  Nvml nvml;
  const NvmlLibrary library{loader, loader.open("libnvidia-ml.so.1", RTLD_LAZY)};
  if (library.handle == nullptr) return nvml;
  nvml.init_code = library.call<nvmlReturn_t()>("nvmlInit_v2");
  unsigned count = 0;
  if (nvml.init_code != NVML_SUCCESS || NVML(nvmlDeviceGetCount_v2, &count) != NVML_SUCCESS) return nvml;
  for (unsigned index = 0; index < count; ++index) nvml.cards.push_back(read_card(library, index));
  return nvml;
}

}  // namespace gpuguard::diagnosis
