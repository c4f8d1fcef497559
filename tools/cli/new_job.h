// Makes this process the root of a new job, within whichever jobs it is in already.
#pragma once

#include <map>
#include <string>

#include "policy/accounts/chain.h"

namespace gpuguard::cli {

struct NewJob {
  Settings settings;
  Chain chain;
  std::optional<ledger::Ledger> ledger{};
};

// `flags` are the variables that the command line sets. Throws Failure for a bad setting.
NewJob begin_job(const std::map<std::string, std::string>& flags, const std::string& program);

}  // namespace gpuguard::cli
