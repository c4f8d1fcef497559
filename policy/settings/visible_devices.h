#pragma once

#include <optional>
#include <string_view>

namespace gpuguard {

// An entry of CUDA_VISIBLE_DEVICES, as strtoul reads it: "1gpu" is 1.
std::optional<long> index_in(std::string_view entry);

// The index of the card that has this ordinal, unless CUDA_VISIBLE_DEVICES names it by UUID or hides it.
std::optional<int> index_of_ordinal(std::optional<std::string_view> visible_devices, int ordinal);

// The ordinal that CUDA would give the card at this PCI-order index, or -1 if CUDA_VISIBLE_DEVICES hides it.
// A prediction, for a process that has not started CUDA; afterwards the driver's own numbering holds.
int predicted_ordinal(std::optional<std::string_view> visible_devices, int index, std::string_view uuid);

}  // namespace gpuguard
