// The text of /etc/gpuguard.conf: the settings as KEY=VALUE lines.
#pragma once

#include <string>
#include <vector>

#include "policy/settings/settings.h"

namespace gpuguard {

inline constexpr const char* kSiteFile = "/etc/gpuguard.conf";
inline constexpr std::size_t kLargestSiteFile = 64 * kKiB;

struct Site {
  Settings settings;
  std::vector<std::string> exempt;  // names and uids
};

// Whatever could be read in two ways, one of which lifts the limit, is an error in the settings.
Site parse_site(std::string_view text);

}  // namespace gpuguard
