#pragma once

#include <nvml.h>

#include <optional>

#include "policy/view.h"

namespace gpuguard {

// What NVML should show of a card in place of `real`, or nothing if no policy applies to it.
// It never starts CUDA.
std::optional<MemoryFigures> shown_through_nvml(nvmlDevice_t device, MemoryFigures real);

}  // namespace gpuguard
