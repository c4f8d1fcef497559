#include "diagnosis/nvml/calls.h"

#include <array>

namespace gpuguard {
namespace {

template <class Record>
std::optional<std::vector<ProcessUse>> list_processes_as(const auto& call, nvmlDevice_t device) {
  std::vector<Record> records(64);
  auto count = static_cast<unsigned>(records.size());
  nvmlReturn_t result = call(device, &count, records.data());
  if (result == NVML_ERROR_INSUFFICIENT_SIZE) {
    count *= 2;  // More may start before the second call.
    records.resize(count);
    result = call(device, &count, records.data());
  }
  if (result != NVML_SUCCESS) return std::nullopt;
  records.resize(count);
  std::vector<ProcessUse> processes;
  processes.reserve(count);
  for (const Record& record : records) processes.push_back({record.pid, record.usedGpuMemory});
  return processes;
}

}  // namespace

int NvmlCalls::index_of(nvmlDevice_t device) const {
  if (nvmlDevice_t parent = nullptr;
      nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device, &parent) == NVML_SUCCESS)
    device = parent;
  unsigned index = 0;
  return nvmlDeviceGetIndex(device, &index) == NVML_SUCCESS ? static_cast<int>(index) : -1;
}

std::string NvmlCalls::model_of(nvmlDevice_t device) const {
  std::array<char, NVML_DEVICE_NAME_V2_BUFFER_SIZE> name{};
  nvmlDeviceGetName(device, name.data(), static_cast<unsigned>(name.size()));
  return name.data();
}

std::string NvmlCalls::uuid_of(nvmlDevice_t device) const {
  std::array<char, NVML_DEVICE_UUID_V2_BUFFER_SIZE> uuid{};
  nvmlDeviceGetUUID(device, uuid.data(), static_cast<unsigned>(uuid.size()));
  return uuid.data();
}

bool NvmlCalls::has_mig_enabled(nvmlDevice_t card) const {
  unsigned mode = 0;
  unsigned pending = 0;
  return nvmlDeviceGetMigMode(card, &mode, &pending) == NVML_SUCCESS && mode == NVML_DEVICE_MIG_ENABLE;
}

std::vector<nvmlDevice_t> NvmlCalls::mig_instances_of(nvmlDevice_t card) const {
  constexpr unsigned kMostInstances = 8;
  std::vector<nvmlDevice_t> instances;
  for (unsigned place = 0; place < kMostInstances; ++place) {
    if (nvmlDevice_t instance = nullptr;
        nvmlDeviceGetMigDeviceHandleByIndex(card, place, &instance) == NVML_SUCCESS)
      instances.push_back(instance);
  }
  return instances;
}

std::optional<MemoryFigures> NvmlCalls::memory_of(nvmlDevice_t device) const {
  nvmlMemory_t memory{};
  if (nvmlDeviceGetMemoryInfo(device, &memory) != NVML_SUCCESS) return std::nullopt;
  return MemoryFigures{memory.free, memory.total};
}

Bytes NvmlCalls::reserve_of(nvmlDevice_t device) const {
  nvmlMemory_v2_t memory{};
  memory.version = nvmlMemory_v2;
  return nvmlDeviceGetMemoryInfo_v2(device, &memory) == NVML_SUCCESS ? memory.reserved : 0;
}

// The first form is the one that every driver has, with the same record.
std::optional<std::vector<ProcessUse>> NvmlCalls::processes_on(nvmlDevice_t device) const {
  auto list = list_processes_as<nvmlProcessInfo_v1_t>(nvmlDeviceGetComputeRunningProcesses, device);
  return list ? list : list_processes_as<nvmlProcessInfo_t>(nvmlDeviceGetComputeRunningProcesses_v3, device);
}

}  // namespace gpuguard
