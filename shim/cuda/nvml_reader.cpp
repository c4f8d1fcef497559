#include "shim/cuda/nvml_reader.h"

#include "diagnosis/facts/nvml_processes.h"
#include "shim/cuda/own_calls.h"

namespace gpuguard {

int NvmlCalls::index_of(nvmlDevice_t device) const {
  if (nvmlDevice_t parent = nullptr;
      nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device, &parent) == NVML_SUCCESS)
    device = parent;
  unsigned index = 0;
  return nvmlDeviceGetIndex(device, &index) == NVML_SUCCESS ? static_cast<int>(index) : -1;
}

int NvmlReader::index(const std::string& uuid) const {
  nvmlDevice_t found = device(uuid);
  return found != nullptr ? calls_.index_of(found) : -1;
}

std::string NvmlCalls::uuid_of(nvmlDevice_t device) const {
  std::array<char, NVML_DEVICE_UUID_V2_BUFFER_SIZE> uuid{};
  nvmlDeviceGetUUID(device, uuid.data(), static_cast<unsigned>(uuid.size()));
  return uuid.data();
}

std::vector<CardName> NvmlReader::cards() const {
  constexpr unsigned kMostInstances = 8;
  std::vector<CardName> found;
  unsigned count = 0;
  if (is_started_) calls_.nvmlDeviceGetCount_v2(&count);
  for (unsigned index = 0; index < count; ++index) {
    nvmlDevice_t card = nullptr;
    if (calls_.nvmlDeviceGetHandleByIndex_v2(index, &card) != NVML_SUCCESS) continue;
    found.push_back({static_cast<int>(index), calls_.uuid_of(card)});
    for (unsigned place = 0; place < kMostInstances; ++place) {
      if (nvmlDevice_t instance = nullptr;
          calls_.nvmlDeviceGetMigDeviceHandleByIndex(card, place, &instance) == NVML_SUCCESS)
        found.push_back({static_cast<int>(index), calls_.uuid_of(instance)});
    }
  }
  return found;
}

NvmlReader::NvmlReader(const NvmlCalls& calls)
    : calls_(calls), is_started_(calls_.nvmlInit_v2() == NVML_SUCCESS) {}

nvmlDevice_t NvmlReader::device(const std::string& uuid) const {
  if (!is_started_ || uuid.empty()) return nullptr;
  // CUDA gives only the bytes of a UUID, not whether they name a card or a MIG instance.
  for (const std::string& labelled : {uuid, "MIG" + uuid.substr(3)}) {
    nvmlDevice_t found = nullptr;
    if (calls_.nvmlDeviceGetHandleByUUID(labelled.c_str(), &found) == NVML_SUCCESS) return found;
  }
  return nullptr;
}

std::optional<std::vector<ProcessUse>> NvmlReader::processes(const std::string& uuid) const {
  nvmlDevice_t found = device(uuid);
  if (found == nullptr) return std::nullopt;
  auto list = diagnosis::list_processes(calls_.nvmlDeviceGetComputeRunningProcesses,
                                        calls_.nvmlDeviceGetComputeRunningProcesses_v3, found);
  if (list) std::erase_if(*list, [](const ProcessUse& process) { return process.used == kUnlimited; });
  return list;
}

std::optional<Bytes> NvmlReader::free_memory(const std::string& uuid) const {
  nvmlDevice_t found = device(uuid);
  nvmlMemory_t memory{};
  const OwnCalls own(Api::nvml);
  const bool is_read = found != nullptr && calls_.nvmlDeviceGetMemoryInfo(found, &memory) == NVML_SUCCESS;
  return is_read ? std::optional<Bytes>(memory.free) : std::nullopt;
}

}  // namespace gpuguard
