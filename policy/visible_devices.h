#pragma once

#include <optional>
#include <string_view>

namespace gpuguard {

// An entry of CUDA_VISIBLE_DEVICES, as strtoul reads it: "1gpu" is 1.
std::optional<long> index_in(std::string_view entry);

// The ordinal that CUDA would give the card at this PCI-order index, or -1 if CUDA_VISIBLE_DEVICES hides it.
// A prediction, for a process that has not started CUDA; afterwards the driver's own numbering holds.
int predicted_ordinal(std::optional<std::string_view> visible_devices, int index, std::string_view uuid);

}  // namespace gpuguard
