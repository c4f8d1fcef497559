// Lineages that only the ledger still knows.
#pragma once

#include "policy/accounts/job.h"

namespace gpuguard {

// For a process that found its lineage through its ancestors, which may have gone when its children look.
void remember_own_lineage(const Lineage& lineage);
std::optional<Lineage> remembered_lineage(int pid);

// Adds the job whose root this tree's root is. That process may have called exec with a clean environment.
void recall_own_run(Lineage& lineage);

}  // namespace gpuguard
