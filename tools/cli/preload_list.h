// /etc/ld.so.preload, which the loader reads for every program of the machine.
#pragma once

#include <string>

namespace gpuguard::cli {

// These two leave other entries and comments as they are, and return whether the list changed. The first puts
// the library in place of any other copy of it. Both throw Failure.
bool preload_for_all(const std::string& library);
bool stop_preloading_for_all();

}  // namespace gpuguard::cli
