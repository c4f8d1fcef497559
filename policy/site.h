// /etc/gpuguard.conf: the settings as KEY=VALUE lines. Its limit is a ceiling on all of one person's
// processes, and the rest are defaults.
#pragma once

#include <string>
#include <vector>

#include "policy/settings.h"

namespace gpuguard {

inline constexpr const char* kSiteFile = "/etc/gpuguard.conf";
inline constexpr std::size_t kLargestSiteFile = 64 * kKiB;

struct Site {
  Settings settings;
  std::vector<std::string> exempt;  // names and uids
};

Site parse_site(std::string_view text);

// The site's settings and then the environment's. `user_name` is asked only if the site lists users.
// A setuid program has no environment as far as gpuguard goes, and gets no setting that writes a file.
Settings load_settings(const char* const* environment, std::string (*user_name)());

// From the password database.
std::string own_user_name();

}  // namespace gpuguard
