// The running jobs, for ps, top, set and metrics.
#pragma once

#include <string>
#include <vector>

#include "policy/ledger/reader.h"

namespace gpuguard::cli {

std::string state_folder();

// This user's, or every user's for root, sorted by card and then by job.
std::vector<ledger::Account> running_jobs();

// Without the cards that a job can see but has not used, unless it has used none.
std::vector<ledger::Account> without_idle_cards(std::vector<ledger::Account> accounts);

std::string user_name(unsigned uid);
std::string limit_text(Bytes limit);

}  // namespace gpuguard::cli
