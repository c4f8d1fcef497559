#pragma once

#include <mutex>

#include "policy/base/guarded.h"

namespace gpuguard {

// Proof that no other thread can destroy a stream or a pool, or begin a capture, through our hooks. It is
// held while gpuguard itself uses the program's streams and pools, and is taken before the spin lock.
using HandlesHeld = Held<std::mutex>;

}  // namespace gpuguard
