// The running and waiting jobs, for ps, top, set and metrics.
#pragma once

#include <string>
#include <vector>

#include "policy/accounts/usage.h"

namespace gpuguard::cli {

// Those of every user whose ledger may be read, which for most is only their own. They are sorted by card and
// then by job.
std::vector<ledger::Usage> running_jobs();

// A job in the queue. Another user's has no name to show, and goes by its pid.
struct Queued {
  ledger::Usage usage;  // on no card, with what it needs of each as its limit
  int pid;
  std::size_t place;  // from 1
  std::size_t cards;
  std::uint64_t waited_ns;
};

// Every user's, in the order in which they would start. Those that have used no card are taken out of
// `running`.
std::vector<Queued> take_waiting_jobs(std::vector<ledger::Usage>& running);

// The table that ps and top show them in, with its heading. Empty if nobody waits.
std::vector<std::string> queue_table(std::span<const Queued> jobs);

ledger::Key own_state_folder();

std::string owner_of(const ledger::Usage& usage);
std::string limit_text(Bytes limit);

}  // namespace gpuguard::cli
