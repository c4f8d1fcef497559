// The jobs that this process belongs to.
#pragma once

#include <span>

#include "policy/accounts/chain.h"

namespace gpuguard {

// Before main, so that every child inherits it.
void mark_process_tree(std::span<char* const> arguments);

// At the first CUDA call, by when the program may have changed its settings. It may add errors to `settings`.
Chain own_chain(Settings& settings);

}  // namespace gpuguard
