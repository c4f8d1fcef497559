// Makes this process the root of a new job, within whichever jobs it is in already.
#pragma once

#include <map>
#include <string>

namespace gpuguard::cli {

// `flags` are the variables that the command line sets. Throws Failure for a bad setting.
void begin_job(const std::map<std::string, std::string>& flags, const std::string& program);

}  // namespace gpuguard::cli
