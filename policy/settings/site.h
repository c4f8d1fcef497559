// The site's policy for this user. Its limit is a ceiling on all of one person's processes, and the rest are
// defaults.
#pragma once

#include <string>

#include "policy/settings/site_file.h"

namespace gpuguard {

// Root and the system's accounts are exempt from the whole file.
inline constexpr unsigned kFirstPersonsUid = 1000;

using PersonOf = Person (*)(unsigned uid);

// What the site gives this process's user. There is no ceiling if there is no file, or for a system account.
// `instead` takes the place of what the file says.
Settings site_settings(PersonOf person_of = person_with, const Site* instead = nullptr);

// The site's settings and then the environment's. A setuid program has no environment as far as gpuguard
// goes, and gets no setting that writes a file.
Settings load_settings(Environment environment, PersonOf person_of = person_with);

}  // namespace gpuguard
