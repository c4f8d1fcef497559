// Finds the lineage of a process whose parent did not pass it on. A Go program, for one, hands its children
// the environment that it was started with, and a login gets a clean one.
#pragma once

#include "policy/accounts/job.h"

namespace gpuguard {

Launch own_launch(std::span<char* const> arguments, Environment environment);

// It reads /proc only where the process would otherwise begin a job.
Lineage find_lineage(const Launch& own);

}  // namespace gpuguard
