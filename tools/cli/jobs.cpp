#include "tools/cli/jobs.h"

#include <unistd.h>

#include <algorithm>
#include <map>

#include "policy/base/files.h"
#include "policy/settings/site.h"

namespace gpuguard::cli {

std::vector<ledger::Usage> running_jobs() {
  // Root is exempt from the site's policy, but must still find its jobs.
  const Site site = parse_site(read_file(kSiteFile, kLargestSiteFile + 1).value_or(""));
  const ledger::Key folder = key_of_state_folder(read_settings(environ, site.settings).state_folder);
  std::vector<ledger::Usage> all;
  for (const auto& ledger : ledger::Ledger::existing(geteuid() == 0))
    std::ranges::move(read_usage(ledger, folder), std::back_inserter(all));
  std::ranges::sort(
      all, {}, [](const auto& usage) { return std::tie(usage.uuid, usage.uid, usage.job, usage.account); });
  return all;
}

std::vector<ledger::Usage> jobs_on_cards() {
  auto jobs = running_jobs();
  std::erase_if(jobs, [](const ledger::Usage& usage) { return !usage.has_card(); });
  return jobs;
}

std::string user_name(unsigned uid) {
  static std::map<unsigned, std::string> names;
  const auto [entry, is_new] = names.try_emplace(uid);
  if (is_new) entry->second = account_name(uid);
  return entry->second.empty() ? std::to_string(uid) : entry->second;
}

std::string limit_text(Bytes limit) { return limit == kUnlimited ? "none" : format_bytes(limit); }

}  // namespace gpuguard::cli
