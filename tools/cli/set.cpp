#include <fmt/format.h>
#include <unistd.h>

#include "policy/job.h"
#include "policy/site.h"
#include "policy/text.h"
#include "tools/cli/commands.h"
#include "tools/cli/jobs.h"

namespace gpuguard::cli {
namespace {

struct Options {
  std::string job;
  std::string limit;
  std::string user;
};

Limit parse_limit(const std::string& text) {
  const std::string entry = "GPUGUARD_LIMIT=" + text;
  const Settings settings = read_settings(std::array<const char*, 2>{entry.c_str()}.data());
  if (!settings.limit.is_set())
    throw Failure(settings.errors.empty() ? "--limit needs a value, such as 8G" : settings.errors[0]);
  return settings.limit;
}

void set_limit(const Options& options) {
  const Limit limit = parse_limit(options.limit);
  if (options.job == kSiteLabel) throw Failure(fmt::format("the site's limit is set in {}", kSiteFile));
  auto accounts = running_jobs();
  std::erase_if(accounts, [&](const auto& account) {
    return account.job != cleaned(options.job) ||
           !(options.user.empty() || user_name(account.uid) == options.user);
  });
  if (accounts.empty())
    throw Failure(fmt::format("no running job is called \"{}\"; see gpuguard ps", options.job));
  if (std::ranges::count(accounts, accounts[0].uid, &ledger::Account::uid) != std::ssize(accounts)) {
    throw Failure(fmt::format("several users have a job called \"{}\"; choose one with --user", options.job));
  }
  bool has_changed = false;
  for (const auto& account : accounts) {
    const Bytes size = limit.for_card({account.ordinal, account.uuid}, account.total);
    if (size == kUnlimited) continue;
    change_limit(state_folder(), account, size);
    has_changed = true;
    fmt::print("{} on {}: limit {} -> {}{}\n", printable(account.job), printable(account.uuid.substr(0, 12)),
               limit_text(account.limit), format_bytes(size),
               account.used > size ? fmt::format("; it keeps the {} that it holds, but cannot grow",
                                                 format_bytes(account.used))
                                   : "");
  }
  if (!has_changed)
    throw Failure(fmt::format("\"{}\" names no card of that job; see gpuguard ps", options.limit));
}

}  // namespace

void add_set(CLI::App& app) {
  CLI::App* set = app.add_subcommand("set", "Change a running job's limit");
  set->footer("Example:\n  gpuguard set sweep-7 --limit 12G");
  const auto options = std::make_shared<Options>();
  set->add_option("JOB", options->job, "Its name, as gpuguard ps shows it")->required();
  set->add_option("--limit", options->limit,
                  "As for GPUGUARD_LIMIT. Cards that a list does not cover keep theirs.")
      ->required();
  set->add_option("--user", options->user, "For root: whose job it is");
  set->callback([options] { set_limit(*options); });
}

}  // namespace gpuguard::cli
