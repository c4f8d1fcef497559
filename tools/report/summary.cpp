#include "tools/report/summary.h"

#include <fmt/format.h>

#include <set>

#include "policy/base/text.h"

namespace gpuguard::report {
namespace {

constexpr std::size_t kMostRows = 10;
constexpr std::size_t kMostRefusalRows = 100;

Table ranked(const char* title, const std::map<std::string, Bytes>& sizes) {
  std::vector<std::pair<std::string, Bytes>> rows(sizes.begin(), sizes.end());
  std::erase_if(rows, [](const auto& row) { return row.second == 0; });
  std::ranges::stable_sort(rows, std::greater{}, [](const auto& row) { return row.second; });
  Table table{title, {}};
  Bytes rest = 0;
  for (const auto& [name, size] : rows) {
    if (table.rows.size() < kMostRows) {
      table.rows.emplace_back(format_bytes(size), name);
    } else {
      rest += size;
    }
  }
  if (rest != 0)
    table.rows.emplace_back(format_bytes(rest), fmt::format("{} others", rows.size() - kMostRows));
  return table;
}

// A helper that allocates for several callers would hide which of them is to blame.
class Lines {
 public:
  explicit Lines(const Run& run) {
    for (const auto& [stack, site] : run.sites) callers_[stack->line()].insert(stack->caller());
  }

  std::string of(const CallStack& stack) {
    const bool is_shared = callers_[stack.line()].size() > 1 && !stack.caller().empty();
    return is_shared ? fmt::format("{}, from {}", stack.line(), stack.caller()) : stack.line();
  }

 private:
  std::map<std::string, std::set<std::string>> callers_;
};

Table refusals_of(const Run& run, Lines& lines) {
  std::vector<const Refusal*> refusals;
  refusals.reserve(run.refusals.size());
  for (const auto& [key, refusal] : run.refusals) refusals.push_back(&refusal);
  std::ranges::sort(refusals, {}, &Refusal::first_time);
  refusals.resize(std::min(refusals.size(), kMostRefusalRows));
  Table table{"Refused", {}};
  std::uint64_t rest = run.refusal_count;
  for (const Refusal* one : refusals) {
    rest -= one->count;
    table.rows.emplace_back(
        format_bytes(one->size),
        fmt::format("{}: {} at {}, with {} in use{}", lines.of(*one->stack), one->call,
                    duration_text(minus(one->first_time, run.first_time)), format_bytes(one->used),
                    one->count > 1 ? fmt::format(" ({} times)", one->count) : ""));
  }
  if (rest != 0) table.rows.emplace_back("", fmt::format("and {} more", rest));
  return table;
}

std::string suggestion_for(const Run& run) {
  const Bytes needed = std::max(run.peak, run.most_wanted);
  if (needed > run.total)
    return fmt::format("The job asked for {}, which is more than the card's {}.", format_bytes(needed),
                       format_bytes(run.total));
  const Bytes limit = round_up(std::min(round_up(plus(needed, needed / 10), 256 * kMiB), run.total), kMiB);
  const auto value = limit % kGiB == 0 ? fmt::format("{}G", limit / kGiB) : fmt::format("{}M", limit / kMiB);
  return run.refusal_count == 0
             ? fmt::format("Suggested limit: GPUGUARD_LIMIT={} (the peak and a tenth)", value)
             : fmt::format(
                   "Suggested limit: at least GPUGUARD_LIMIT={} (the job may want more once it gets past its "
                   "refusal)",
                   value);
}

std::string as_text(const Table& table) {
  if (table.rows.empty()) return "";
  std::string text = fmt::format("\n{}:\n", table.title);
  for (const auto& [figure, name] : table.rows)
    text += fmt::format("  {:>10}  {:.400}\n", figure, printable(name));
  return text;
}

}  // namespace

std::string duration_text(std::uint64_t microseconds) {
  const double seconds = static_cast<double>(microseconds) / 1e6;
  if (seconds < 1) return fmt::format("{:.3g} ms", seconds * 1000);
  return seconds < 600     ? fmt::format("{:.3g} s", seconds)
         : seconds < 36000 ? fmt::format("{:.3g} min", seconds / 60)
                           : fmt::format("{:.3g} h", seconds / 3600);
}

Summary summarise(const Run& run) {
  std::map<std::string, Bytes> by_library;
  std::map<std::string, Bytes> by_line;
  std::map<std::string, Bytes> never_freed;
  Bytes overhead = run.peak;
  Lines lines(run);
  for (const auto& [stack, site] : run.sites) {
    by_library[stack->library()] += run.at_peak(site);
    const auto& line = lines.of(*stack);
    by_line[line] += run.at_peak(site);
    never_freed[line] += site.never_freed;
    overhead = minus(overhead, run.at_peak(site));
  }
  by_library[kOverhead] = overhead;
  return {fmt::format("Job {} on {:.12}", run.job, run.uuid),
          fmt::format("Peak {} at {}, {}; {} {}, {} {}", format_bytes(run.peak),
                      duration_text(minus(run.peak_time, run.first_time)),
                      run.limit != 0 ? "limit " + format_bytes(run.limit) : "no limit", run.holders.size(),
                      run.holders.size() == 1 ? "process" : "processes", run.refusal_count,
                      run.refusal_count == 1 ? "refusal" : "refusals"),
          {ranked("At the peak, by line", by_line), ranked("At the peak, by library", by_library),
           refusals_of(run, lines), ranked("Never freed", never_freed)},
          suggestion_for(run)};
}

Table failures_of(const Analysis& analysis) {
  Table table{"Failed calls", {}};
  for (const auto& [failure, count] : analysis.failures()) {
    if (table.rows.size() < kMostRefusalRows) table.rows.emplace_back(fmt::format("{} x", count), failure);
  }
  return table;
}

std::string as_text(const Analysis& analysis) {
  std::string text;
  for (const Run* run : analysis.runs()) {
    const Summary summary = summarise(*run);
    text += fmt::format("{}{}\n{}\n", text.empty() ? "" : "\n\n", printable(summary.title), summary.headline);
    for (const Table& table : summary.tables) text += as_text(table);
    text += fmt::format("\n{}\n", summary.suggestion);
  }
  return (text.empty() ? "No GPU memory was taken.\n" : text) + as_text(failures_of(analysis));
}

}  // namespace gpuguard::report
