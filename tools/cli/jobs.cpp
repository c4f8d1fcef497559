#include "tools/cli/jobs.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <set>

#include "policy/files.h"
#include "policy/ledger/files.h"
#include "policy/site.h"

namespace gpuguard::cli {

// Root is exempt from the site's policy, but must still find its ledgers.
std::string state_folder() {
  return read_settings(environ, parse_site(read_file(kSiteFile, kLargestSiteFile + 1).value_or("")).settings)
      .state_folder;
}

std::vector<ledger::Account> running_jobs() {
  const std::string base = state_folder();
  std::vector<ledger::Account> all;
  for (const unsigned uid : geteuid() == 0 ? ledger::users_with_folders(base) : std::vector{geteuid()}) {
    std::ranges::move(ledger::read_accounts(base, uid), std::back_inserter(all));
  }
  std::ranges::sort(all, {}, [](const auto& account) {
    return std::tie(account.uuid, account.uid, account.job, account.file);
  });
  return all;
}

std::vector<ledger::Account> without_idle_cards(std::vector<ledger::Account> accounts) {
  std::set<std::pair<unsigned, std::string>> active;
  for (const auto& account : accounts) {
    if (account.peak != 0) active.emplace(account.uid, account.job);
  }
  std::erase_if(accounts, [&](const auto& account) {
    return account.peak == 0 && active.contains({account.uid, account.job});
  });
  return accounts;
}

std::string user_name(unsigned uid) {
  static std::map<unsigned, std::string> names;
  if (!names.contains(uid)) {
    const passwd* entry = getpwuid(uid);
    names[uid] = entry != nullptr ? entry->pw_name : std::to_string(uid);
  }
  return names[uid];
}

std::string limit_text(Bytes limit) { return limit == kUnlimited ? "none" : format_bytes(limit); }

}  // namespace gpuguard::cli
