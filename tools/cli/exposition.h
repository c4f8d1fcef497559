// The figures of jobs, users, cards and the queue, in Prometheus's text format.
#pragma once

#include "tools/cli/visible_cards.h"

namespace gpuguard::cli {

std::string exposition(const MachineCards& machine);

// Those who have jobs that this process may not read.
std::vector<std::string> unreadable_users();

}  // namespace gpuguard::cli
