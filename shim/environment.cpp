#include "shim/environment.h"

#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "shim/loader/libraries.h"

namespace gpuguard {

const char* environment_entry(std::string_view name) {
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    if (std::strncmp(*entry, name.data(), name.size()) == 0 && (*entry)[name.size()] == '=') return *entry;
  }
  return nullptr;
}

std::string_view environment_value(std::string_view name) {
  const char* entry = environment_entry(name);
  return entry != nullptr ? entry + name.size() + 1 : "";
}

void set_environment(const char* name, const char* value) {
  reinterpret_cast<decltype(&setenv)>(next_definition("setenv"))(name, value, 1);
}

}  // namespace gpuguard
