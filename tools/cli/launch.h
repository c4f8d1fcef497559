// Prepares this process's environment for a program, and becomes that program.
#pragma once

#include <string>
#include <vector>

namespace gpuguard::cli {

void add_preload();
void use_simulator();
[[noreturn]] void execute(std::vector<std::string> command);

}  // namespace gpuguard::cli
