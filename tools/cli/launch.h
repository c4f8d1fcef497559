// Prepares this process's environment for a program, and becomes that program.
#pragma once

#include <string>
#include <vector>

#include "tools/cli/commands.h"

namespace gpuguard::cli {

void add_preload();
void use_simulator();
Failure cannot_run(const std::string& program, int error);
[[noreturn]] void execute(std::vector<std::string> command);

}  // namespace gpuguard::cli
