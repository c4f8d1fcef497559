#include "policy/accounts/last_good_site.h"

#include <fmt/format.h>

#include "policy/base/clock.h"
#include "policy/settings/site.h"

namespace gpuguard {

void remember_site(const ledger::Ledger& ledger, const Settings& settings) {
  if (!settings.site_text) return;
  auto& copies = ledger->site_copies;
  const auto earlier = copies.rows();
  const auto same = std::ranges::find_if(
      earlier, [&](ledger::RowId row) { return copies[row].text.text() == settings.site_text; });
  if (same != earlier.end()) {
    ledger::atomically(copies[*same].seen_ns) = boot_time_ns();
  } else {
    const auto copy = std::make_unique<ledger::SiteCopy>();
    copy->seen_ns = boot_time_ns();
    settings.site_text->copy(copy->text.letters.data(), kLargestSiteFile);
    ledger.insert(copies, *copy);
  }
  for (auto row = earlier.begin(); row != earlier.end(); ++row) {
    if (row != same) ledger.erase(copies, *row);
  }
}

Settings load_settings_within(const Lineage& jobs, Environment environment) {
  Settings settings = load_settings(environment);
  if (!settings.is_site_file_bad || !settings.may_write_files) return settings;
  const std::uint64_t began_ns = (jobs.enclosing.empty() ? jobs.tree : jobs.enclosing.front()).since_ns;
  for (const ledger::Ledger& ledger : ledger::Ledger::existing()) {
    for (const ledger::RowId row : ledger->site_copies.rows()) {
      const Site site = parse_site(ledger->site_copies[row].text.text());
      if (ledger::atomically(ledger->site_copies[row].seen_ns) < began_ns || !site.errors.empty() ||
          !ledger->site_copies.holds(row))
        continue;
      Settings last_good = read_settings(environment, site_settings(person_with, &site));
      last_good.site_text.reset();
      last_good.warnings.push_back(
          fmt::format("{}; this job keeps the last good limits", settings.errors.front()));
      return last_good;
    }
  }
  return settings;
}

}  // namespace gpuguard
