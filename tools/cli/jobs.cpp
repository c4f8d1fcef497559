#include "tools/cli/jobs.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <set>

#include "policy/base/files.h"
#include "policy/base/text.h"
#include "policy/queue/status.h"
#include "policy/settings/site.h"
#include "tools/cli/terminal.h"

namespace gpuguard::cli {

ledger::Key own_state_folder() {
  // Root is exempt from the site's policy, but must still find its jobs.
  const Settings everyones = settings_for([](std::string_view) { return false; }, read_site());
  return key_of_state_folder(read_settings(environ, everyones).state_folder);
}

std::vector<ledger::Usage> running_jobs() {
  const ledger::Key folder = own_state_folder();
  std::vector<ledger::Usage> all;
  for (const auto& ledger : ledger::Ledger::existing(true))
    std::ranges::move(read_usage(ledger, folder), std::back_inserter(all));
  std::ranges::sort(
      all, {}, [](const auto& usage) { return std::tie(usage.uuid, usage.uid, usage.job, usage.account); });
  return all;
}

std::vector<Queued> take_waiting_jobs(std::vector<ledger::Usage>& running) {
  const ledger::Key folder = own_state_folder();
  queue::Boards boards;
  queue::Picture picture = boards.read(folder);
  std::erase_if(picture.line, [self = ledger::own_process_id()](const queue::Waiting& job) {
    return !queue::is_present(job.process, self);
  });
  put_in_line(picture.line, picture.claims);
  std::set<int> present;
  for (const queue::Waiting& job : picture.line) present.insert(job.process.pid);
  // A stopped waiter is skipped for now, so it stands last.
  for (const queue::Board& board : queue::Board::existing(true)) {
    queue::Picture all;
    board.read_tickets(folder, all, true);
    std::ranges::copy_if(all.line, std::back_inserter(picture.line), [&](const queue::Waiting& job) {
      return !present.contains(job.process.pid) && board.is_alive(job.process, ledger::kNoBeacon);
    });
  }
  std::map<std::pair<unsigned, ledger::Key>, const ledger::Usage*> known;
  for (const ledger::Usage& usage : running) known[{usage.uid, usage.account}] = &usage;
  std::vector<Queued> waiting;
  std::set<std::pair<unsigned, ledger::Key>> listed;
  for (const queue::Waiting& job : picture.line) {
    const std::pair id(job.user.uid, job.request.job.own);
    if (!listed.insert(id).second) continue;
    const ledger::Usage* own = known[id];
    const ledger::Usage usage{.uid = id.first,
                              .account = id.second,
                              .job = own != nullptr ? own->job : fmt::format("(pid {})", job.process.pid),
                              .outer_job = own != nullptr ? own->outer_job : "",
                              .limit = job.options.front().need};
    waiting.push_back({usage, job.process.pid, waiting.size() + 1, job.request.count,
                       minus(boot_time_ns(), job.request.since_ns)});
  }
  std::erase_if(running, [&](const ledger::Usage& usage) {
    return !usage.has_card() && listed.contains({usage.uid, usage.account});
  });
  return waiting;
}

std::vector<std::string> queue_table(std::span<const Queued> jobs) {
  if (jobs.empty()) return {};
  std::size_t width = 7;
  for (const Queued& job : jobs) width = std::max(width, printable(job.usage.job).size());
  const auto row = [width](const auto&... cells) {
    return fmt::format("{1:>5} {2:<{0}} {3:<8} {4:>7} {5:>4} {6:>9} {7:>12}", width, cells...);
  };
  std::vector<std::string> lines{
      coloured(Colour::bold, row("PLACE", "WAITING", "USER", "PID", "GPUS", "NEEDS", "FOR"))};
  for (const Queued& job : jobs) {
    lines.push_back(row(job.place, printable(job.usage.job), printable(owner_of(job.usage)), job.pid,
                        job.cards, format_bytes(job.usage.limit), queue::format_span(job.waited_ns)));
  }
  return lines;
}

// A name that was not found is asked for again, since the exporter runs for months.
std::string owner_of(const ledger::Usage& usage) {
  static std::map<unsigned, std::string> names;
  std::string& name = names[usage.uid];
  if (name.empty() || all_digits(name)) name = user_name(usage.uid);
  return name;
}

std::string limit_text(Bytes limit) { return limit == kUnlimited ? "none" : format_bytes(limit); }

}  // namespace gpuguard::cli
