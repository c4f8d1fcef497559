// Whom the names in the site file mean.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace gpuguard {

// Whether an account of the site file, such as "alice", "1007" or "@students", means this person.
using Person = std::function<bool(std::string_view account)>;

// By the system's databases, which are asked only when an account is. A uid that they do not know has the
// groups of this process, if it is this process's.
Person person_with(unsigned uid);

// By the environment and by numbers alone, for a process that is too young to ask the databases.
Person person_by_environment(unsigned uid);

// A name or a number. Nothing if the database does not know the name.
std::optional<unsigned> uid_of(std::string_view user);
std::optional<unsigned> gid_of(std::string_view group);

// From the password database. Empty if the uid is not there.
std::string account_name(unsigned uid);
// The same, or else the number.
std::string user_name(unsigned uid);

}  // namespace gpuguard
