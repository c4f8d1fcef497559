// Where the command's own files are: in lib/, beside its bin/. Each function throws if they are missing.
#pragma once

#include <filesystem>

namespace gpuguard::cli {

std::filesystem::path library_path();
std::filesystem::path simulator_folder();

}  // namespace gpuguard::cli
