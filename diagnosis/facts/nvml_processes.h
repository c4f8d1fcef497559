// Reads a card's list of processes, for the probes and for the meter.
#pragma once

#include <nvml.h>

#include <optional>
#include <vector>

#include "policy/memory/implicit_memory.h"

namespace gpuguard::diagnosis {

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

// Takes nvmlDeviceGetComputeRunningProcesses and its _v3. The first is the one that every driver has, with
// the same record. A figure that NVML does not have is kUnlimited.
std::optional<std::vector<ProcessUse>> list_processes(const auto& first, const auto& third,
                                                      nvmlDevice_t device) {
  auto list = list_processes_as<nvmlProcessInfo_v1_t>(first, device);
  return list ? list : list_processes_as<nvmlProcessInfo_t>(third, device);
}

}  // namespace gpuguard::diagnosis
