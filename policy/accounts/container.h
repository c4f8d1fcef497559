// A container's limit stands in its first process's environment, which other users may not read, and which
// sshd overwrites. So that process leaves a note of it for the logins that arrive with a clean environment.
#pragma once

#include <vector>

#include "policy/accounts/job.h"

namespace gpuguard {

// Whether /etc/ld.so.preload names the library. Only then does it reach a clean environment.
bool is_preloaded_for_all();

void publish_container_jobs(const std::vector<Job>& jobs);
std::vector<Job> published_container_jobs();

}  // namespace gpuguard
