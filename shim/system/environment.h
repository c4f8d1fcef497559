// The environment, at a time when the program's own getenv and setenv may not be ready: bash defines both.
#pragma once

#include <unistd.h>

#include "policy/base/process.h"

namespace gpuguard {

inline std::string_view environment_value(std::string_view name) { return value_in(environ, name); }
void set_environment(const char* name, const char* value);

}  // namespace gpuguard
