#pragma once

#include <string>

#include "shim/events/call.h"

namespace gpuguard {

// "CUDA_ERROR_NO_DEVICE". `real` is the function that returned the code.
std::string error_name(Api api, const void* real, int code);

}  // namespace gpuguard
