// From a failed start to its cause and its fix.
#pragma once

#include "diagnosis/facts.h"

namespace gpuguard::diagnosis {

struct Finding {
  std::string cause;
  bool is_certain = false;
  std::string evidence;
  std::string fix;
};

struct Diagnosis {
  std::vector<Finding> findings;  // The best comes first. Empty if no rule applies.
  Labelled facts;
  bool has_nvidia_hardware = false;
};

// The loader, without gpuguard's hooks.
struct Loader {
  void* (*open)(const char* name, int flags);
  void* (*find)(void* handle, const char* name);
  char* (*error)();
};

// Probes the machine and applies the rules. It takes three seconds at most.
Diagnosis diagnose(const Incident& incident, const Loader& loader);

// What to say when no rule applies.
Finding unknown_cause(const Incident& incident, const Diagnosis& diagnosis);

}  // namespace gpuguard::diagnosis
