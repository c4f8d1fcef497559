#include "shim/reporting/reporter.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "policy/settings/site_file.h"
#include "shim/system/output.h"

namespace gpuguard {
namespace {

// "pid 4122 (python) 1.5 GiB, ..."
std::string list_of(const std::vector<ledger::Holder>& holders) {
  constexpr std::size_t kMostNamed = 8;
  std::vector<std::string> names;
  for (const auto& holder : std::span(holders).first(std::min(holders.size(), kMostNamed)))
    names.push_back(fmt::format("pid {} ({}) {}", holder.pid, holder.name, format_bytes(holder.used)));
  if (holders.size() > kMostNamed) names.push_back(fmt::format("and {} more", holders.size() - kMostNamed));
  return fmt::format("{}", fmt::join(names, ", "));
}

// Where to go to change the limit that binds.
std::string source_of(const Refused& refused) {
  if (refused.is_own_job) return "GPUGUARD_LIMIT";
  if (refused.account->spans_cards) return fmt::format("TOTAL in {}, over all cards", kSiteFile);
  return refused.account->is_persons ? kSiteFile
                                     : fmt::format("job {}, which this one runs in", refused.account->label);
}

Entry entry_of(const Refused& refused, const char* call) {
  std::vector<std::string> parts;
  for (std::size_t kind = 0; kind < refused.held.size(); ++kind) {
    if (refused.held[kind] != 0)
      parts.push_back(fmt::format("{} {}", kKindNames[kind], format_bytes(refused.held[kind])));
  }
  const std::string by_kind = fmt::format("{}", fmt::join(parts, ", "));
  const std::string others = list_of(refused.others);
  return {.level = LogLevel::warn,
          .name = "refused",
          .message = fmt::format("{} refused: {} asked on {}, with {} in use of a limit of {} ({})", call,
                                 format_bytes(refused.requested), refused.card->label(),
                                 format_bytes(refused.used), format_bytes(refused.limit), source_of(refused)),
          .fields = {{"call", call},
                     {"gpu", std::int64_t{refused.card->name.ordinal}},
                     {"uuid", refused.card->name.uuid},
                     {"requested", refused.requested},
                     {"used", refused.used},
                     {"limit", refused.limit},
                     {"account", refused.account != nullptr ? refused.account->label : ""},
                     {"held", by_kind},
                     {"others", others}},
          .notes = {{"held", by_kind}, {"others", others}},
          .stack = Stack::capture()};
}

}  // namespace

Reporter::Reporter(const Settings& settings, const Account& job, History& history, Trackers& trackers)
    : log(settings),
      explainer(history, log, trackers.cuda, settings),
      trace(settings.trace.empty()
                ? nullptr
                : std::make_unique<Trace>(expand_path(settings.trace), job, trackers, log)),
      trackers_(trackers) {}

void Reporter::take(const Hook& hook, std::span<const Event> events) noexcept {
  try {
    for (const Event& event : events) std::visit([&](const auto& one) { report(hook, one); }, event);
  } catch (const std::exception&) {  // Out of host memory: the caller still gets its code.
  }
  if (trace) trace->write(hook, events);
}

void Reporter::report(const Hook& /*hook*/, const Notice& notice) {
  if (notice.once_for) return log.say_once(notice.level, notice.name, *notice.once_for, notice.message);
  log.say(notice.level, notice.name, notice.message);
}

void Reporter::report(const Hook& /*hook*/, const CardFound& found) {
  const auto& [card, view] = found;
  std::string message =
      fmt::format("{} ({}, {}): {}", card->label(), card->name.uuid, format_bytes(card->total),
                  view.is_limited() ? "limit " + format_bytes(view.limit) : "no limit");
  if (view.headroom != 0)
    message += fmt::format(", headroom {} hidden from the figures", format_bytes(view.headroom));
  Entry entry{LogLevel::info,
              "policy",
              message,
              {{"gpu", std::int64_t{card->name.ordinal}}, {"headroom", view.headroom}}};
  if (view.is_limited()) entry.fields.emplace_back("limit", view.limit);
  log.write(entry);
}

void Reporter::report(const Hook& hook, const Refused& refused) {
  if (StartupNotes* notes = StartupNotes::outermost())
    notes->refusal = {refused.limit, refused.used, refused.account != nullptr && refused.account->is_persons};
  log.write_folded(LogLevel::warn,
                   fmt::format("{} was refused on GPU {}", hook.base, refused.card->name.ordinal),
                   refused.requested, [&] { return entry_of(refused, hook.base); });
}

void Reporter::report(const Hook& /*hook*/, const LimitTooSmall& small) {
  log.write_folded(LogLevel::warn, small.card->label() + " had too small a limit for a context", 0, [&] {
    Entry entry{LogLevel::warn, "problem", "every allocation on " + small.card->label() + " will be refused"};
    add_finding(entry, {"limit-too-small", true,
                        fmt::format("the limit of {} is too small for a CUDA context, which takes {}",
                                    format_bytes(small.limit), format_bytes(small.context)),
                        small.is_sites ? diagnosis::kAskForHigherCeiling : "raise GPUGUARD_LIMIT"});
    return entry;
  });
}

void Reporter::report(const Hook& /*hook*/, const ContextRefused& refused) {
  StartupNotes::outermost()->refusal = {refused.limit, refused.used, refused.is_sites};
}

void Reporter::report(const Hook& /*hook*/, const WaitFailed& failed) {
  StartupNotes::outermost()->wait_ending = failed.ending;
}

void Reporter::report_peaks() {
  for (Card* card : trackers_.cards.all()) {
    const Bytes peak = card->budget(Locked(trackers_.lock)).peak();
    if (peak == 0) continue;
    const auto of_limit = card->view().is_limited() ? " of its limit of " + format_bytes(card->limit()) : "";
    log.write({LogLevel::info,
               "peak",
               fmt::format("{} peaked at {}{}", card->facts.label(), format_bytes(peak), of_limit),
               {{"gpu", std::int64_t{card->ordinal()}}, {"peak", peak}}});
  }
}

void Reporter::finish(bool is_interrupted) noexcept {
  if (trace) trace->finish();
  if (is_interrupted) return;
  try {
    log.report_folded();
    if (log.shows(LogLevel::info)) report_peaks();
  } catch (const std::exception&) {  // Out of host memory: the exit goes on without the summary.
  }
}

}  // namespace gpuguard
