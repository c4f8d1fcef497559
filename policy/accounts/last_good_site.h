// A bad edit of the site file stops new jobs, but not the next step of one that is under way.
#pragma once

#include "policy/accounts/job.h"
#include "policy/accounts/ledger.h"

namespace gpuguard {

// Does nothing unless the settings came from a good file.
void remember_site(const ledger::Ledger& ledger, const Settings& settings);

// As load_settings gives them. If the site file is bad, and was good at some time since the outermost of
// these jobs began, its text of then serves.
Settings load_settings_within(const Lineage& jobs, Environment environment);

}  // namespace gpuguard
