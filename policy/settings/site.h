// The site's policy for this user. Its limit is a ceiling on all of one person's processes, and the rest are
// defaults.
#pragma once

#include <string>

#include "policy/settings/site_file.h"

namespace gpuguard {

// A user's name, from the uid.
using UserName = std::string (*)(unsigned uid);

// The site's settings and then the environment's. `name_of` is asked only if the site lists users.
// A setuid program has no environment as far as gpuguard goes, and gets no setting that writes a file.
Settings load_settings(Environment environment, UserName name_of);

// From the password database. Empty if the uid is not there.
std::string account_name(unsigned uid);
// The same, or else the number.
std::string user_name(unsigned uid);

}  // namespace gpuguard
