// The environment, at a time when the program's own getenv and setenv may not be ready: bash defines both.
#pragma once

#include <string_view>

namespace gpuguard {

// "NAME=value", or null.
const char* environment_entry(std::string_view name);
std::string_view environment_value(std::string_view name);
void set_environment(const char* name, const char* value);

}  // namespace gpuguard
