// The text of /etc/gpuguard.conf: KEY=VALUE lines, first for everyone and then in sections.
#pragma once

#include <string>
#include <vector>

#include "policy/settings/person.h"
#include "policy/settings/settings.h"

namespace gpuguard {

inline constexpr const char* kSiteFile = "/etc/gpuguard.conf";
inline constexpr std::size_t kLargestSiteFile = 64 * kKiB;

// A user's name or uid, or a group's with an @ before it.
struct NamedAccount {
  std::string name;
  std::size_t line;
};

struct Assignment {
  std::string name;  // with its GPUGUARD_
  std::string value;
  std::size_t line;
};

struct Section {
  NamedAccount account;  // empty for the lines at the top
  std::vector<Assignment> assignments{};
};

struct Site {
  std::vector<Section> sections{{}};  // The first is the top.
  std::vector<NamedAccount> exempt;
  std::vector<std::string> errors;
  std::string text;
};

// Whatever could be read in two ways, one of which lifts the limit, is an error. `path` is for the errors.
Site parse_site(std::string_view text, std::string_view path = kSiteFile);
Site read_site(const std::string& path = kSiteFile);

// The limit of a LIMIT line that has been parsed once without error.
Limit limit_in(const Assignment& assignment);

// One person's ceiling and defaults. A person who is exempt has an empty ceiling, and none of the errors.
Settings settings_for(const Person& person, const Site& site);

}  // namespace gpuguard
