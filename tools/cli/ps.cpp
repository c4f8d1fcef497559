#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "policy/base/text.h"
#include "tools/cli/commands.h"
#include "tools/cli/jobs.h"
#include "tools/cli/terminal.h"

namespace gpuguard::cli {
namespace {

using Json = nlohmann::ordered_json;

Json entry_of(const ledger::Usage& account, const char* state) {
  Json processes = Json::array();
  for (const auto& holder : account.holders)
    processes.push_back({{"pid", holder.pid}, {"name", holder.name}, {"used", holder.used}});
  return {{"job", account.job},
          {"state", state},
          {"within", account.outer_job.empty() ? Json() : Json(account.outer_job)},
          {"user", owner_of(account)},
          {"gpu", account.uuid},
          {"used", account.used},
          {"peak", account.peak},
          {"limit", account.limit == kUnlimited ? Json() : Json(account.limit)},
          {"refusals", account.refusals},
          {"processes", processes}};
}

void print_json(const std::vector<ledger::Usage>& accounts, const std::vector<Queued>& waiting) {
  Json jobs = Json::array();
  for (const auto& account : accounts) jobs.push_back(entry_of(account, "running"));
  for (const Queued& job : waiting) {
    jobs.push_back(entry_of(job.usage, "waiting"));
    jobs.back().update(
        {{"place", job.place}, {"pid", job.pid}, {"gpus", job.cards}, {"waited", job.waited_ns / kSecondNs}});
  }
  fmt::print("{}\n", Json{{"jobs", jobs}}.dump(2, ' ', true, Json::error_handler_t::replace));
}

void print_table(const std::vector<ledger::Usage>& accounts, const std::vector<Queued>& waiting) {
  std::size_t width = 3;
  for (const auto& account : accounts) width = std::max(width, printable(account.job).size());
  const auto row = [width](const auto&... cells) {
    return fmt::format("{1:<{0}} {2:<8} {3:<12} {4:>9} {5:>9} {6:>9} {7:>7} {8:>5}", width, cells...);
  };
  fmt::print("{}\n",
             coloured(Colour::bold, row("JOB", "USER", "GPU", "USED", "PEAK", "LIMIT", "REFUSED", "PROCS")));
  for (const auto& account : accounts) {
    fmt::print("{}\n",
               row(printable(account.job), owner_of(account),
                   account.has_card()               ? printable(account.uuid.substr(0, 12))
                   : account.job == kSiteTotalLabel ? "all"
                                                    : "-",
                   format_bytes(account.used), format_bytes(account.peak),
                   account.has_card() || account.limit != kUnlimited ? limit_text(account.limit) : "-",
                   account.refusals, account.holders.size()));
  }
  if (!waiting.empty()) fmt::print("\n{}\n", fmt::join(queue_table(waiting), "\n"));
}

}  // namespace

void add_ps(CLI::App& app) {
  CLI::App* ps = app.add_subcommand("ps", "List the running jobs and their use, and those that wait");
  ps->footer("Example:\n  gpuguard ps --json");
  const CLI::Option* as_json = ps->add_flag("--json")->description("Print JSON");
  ps->callback([as_json] {
    auto running = running_jobs();
    const auto waiting = take_waiting_jobs(running);
    (*as_json ? print_json : print_table)(running, waiting);
  });
}

}  // namespace gpuguard::cli
