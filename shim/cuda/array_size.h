#pragma once

#include <cuda.h>

#include "policy/base/bytes.h"

namespace gpuguard {

// The memory that an array will take. The driver tells that only of arrays that have none yet, and rounded
// up.
Bytes array_size(const CUDA_ARRAY3D_DESCRIPTOR& shape, unsigned levels = 1);

}  // namespace gpuguard
