#include "shim/books/nvml_reader.h"

#include "diagnosis/nvml_processes.h"
#include "shim/loader/hook.h"
#include "shim/session.h"

namespace gpuguard {
namespace {

const NvmlCalls& calls() { return books().nvml_calls.get(); }

}  // namespace

int NvmlCalls::index_of(nvmlDevice_t device) const {
  if (nvmlDevice_t parent = nullptr;
      nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device, &parent) == NVML_SUCCESS)
    device = parent;
  unsigned index = 0;
  return nvmlDeviceGetIndex(device, &index) == NVML_SUCCESS ? static_cast<int>(index) : -1;
}

int NvmlReader::index(const std::string& uuid) const {
  nvmlDevice_t found = device(uuid);
  return found != nullptr ? calls().index_of(found) : -1;
}

NvmlReader::NvmlReader() : is_started_(calls().nvmlInit_v2() == NVML_SUCCESS) {}

nvmlDevice_t NvmlReader::device(const std::string& uuid) const {
  if (!is_started_ || uuid.empty()) return nullptr;
  // CUDA gives only the bytes of a UUID, not whether they name a card or a MIG instance.
  for (const std::string& labelled : {uuid, "MIG" + uuid.substr(3)}) {
    nvmlDevice_t found = nullptr;
    if (calls().nvmlDeviceGetHandleByUUID(labelled.c_str(), &found) == NVML_SUCCESS) return found;
  }
  return nullptr;
}

std::optional<std::vector<ProcessUse>> NvmlReader::processes(const std::string& uuid) const {
  nvmlDevice_t found = device(uuid);
  if (found == nullptr) return std::nullopt;
  auto list = diagnosis::list_processes(calls().nvmlDeviceGetComputeRunningProcesses,
                                        calls().nvmlDeviceGetComputeRunningProcesses_v3, found);
  if (list) std::erase_if(*list, [](const ProcessUse& process) { return process.used == kUnlimited; });
  return list;
}

std::optional<Bytes> NvmlReader::free_memory(const std::string& uuid) const {
  nvmlDevice_t found = device(uuid);
  nvmlMemory_t memory{};
  const OwnCalls own(Api::nvml);
  const bool is_read = found != nullptr && calls().nvmlDeviceGetMemoryInfo(found, &memory) == NVML_SUCCESS;
  return is_read ? std::optional<Bytes>(memory.free) : std::nullopt;
}

}  // namespace gpuguard
