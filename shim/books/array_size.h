#pragma once

#include "shim/books/card.h"

namespace gpuguard {

// The memory that an array will take, whose layout only the driver knows. `levels` is absent for a plain
// array.
Bytes array_size(const Card& card, const CUDA_ARRAY3D_DESCRIPTOR& shape, std::optional<unsigned> levels);

}  // namespace gpuguard
