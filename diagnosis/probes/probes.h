// Probes only read, and need no root. They run in an isolated child.
#pragma once

#include "diagnosis/facts/facts.h"

namespace gpuguard::diagnosis {

// The loader, without gpuguard's hooks.
struct Loader {
  void* (*open)(const char* name, int flags);
  void* (*find)(void* handle, const char* name);
  char* (*error)();
};

Process probe_process(unsigned pid, const Loader& loader);
Kernel probe_kernel();
// What touches the cards themselves: their PCI configuration and device nodes.
void probe_devices(Kernel& kernel);
Libraries probe_libraries(const Incident& incident, const Loader& loader);
std::vector<Framework> probe_frameworks(const std::vector<std::string>& mapped);
Nvml probe_nvml(const Loader& loader);

}  // namespace gpuguard::diagnosis
