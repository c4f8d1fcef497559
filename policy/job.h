// Which job a process belongs to.
#pragma once

#include <span>
#include <string>

#include "policy/settings.h"

namespace gpuguard {

// Carries a process tree's identity to its children, as "uid:token:label". It survives their parents.
inline constexpr const char* kTreeVariable = "GPUGUARD_TREE";

// The label of a user's account under the site's ceiling.
inline constexpr const char* kSiteLabel = "(site limit)";

struct Launch {
  std::span<char* const> arguments;
  unsigned uid;
  int pid;
  int process_group;
  std::uint64_t clock_ns;
  bool (*is_input_a_terminal)();
};

// The marker for a process that has just started, given the one that it inherited.
std::string tree_marker(std::string_view inherited, const Launch& launch);

struct JobName {
  std::string key;
  std::string label;  // what ps shows, and what set takes
};

// `process` describes this process alone, in the form of a marker.
JobName job_of(const Settings& settings, std::string_view marker, std::string_view process);

}  // namespace gpuguard
