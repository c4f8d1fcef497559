// The running jobs, for ps, top, set and metrics.
#pragma once

#include <string>
#include <vector>

#include "policy/accounts/usage.h"

namespace gpuguard::cli {

// This user's, or every user's for root, sorted by card and then by job.
std::vector<ledger::Usage> running_jobs();

// Those that have used a card.
std::vector<ledger::Usage> jobs_on_cards();

std::string user_name(unsigned uid);
std::string limit_text(Bytes limit);

}  // namespace gpuguard::cli
