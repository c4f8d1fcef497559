#pragma once

#include <optional>
#include <string_view>

namespace gpuguard {

// The ordinal that CUDA would give the card at this PCI-order index, or -1 if CUDA_VISIBLE_DEVICES hides it.
// A prediction, for a process that has not started CUDA; afterwards the driver's own numbering holds.
int predicted_ordinal(std::optional<std::string_view> visible_devices, int index, std::string_view uuid);

}  // namespace gpuguard
