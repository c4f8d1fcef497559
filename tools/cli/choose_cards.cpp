#include "tools/cli/choose_cards.h"

#include <fmt/format.h>

#include "policy/queue/waiter.h"
#include "tools/cli/commands.h"
#include "tools/cli/site_rules.h"

namespace gpuguard::cli {
namespace {

std::string gpus(std::size_t count) { return fmt::format("{} GPU{}", count, count == 1 ? "" : "s"); }

// Those that could ever hold the limit. Throws Failure if they are too few.
std::vector<ledger::Key> large_enough(std::span<const queue::Gauge> gauges, const Limit& limit,
                                      std::size_t count) {
  std::vector<ledger::Key> cards;
  std::size_t visible = 0;
  const queue::Gauge* too_small = nullptr;
  for (const queue::Gauge& card : gauges) {
    if (card.name.ordinal < 0) continue;
    ++visible;
    if (limit.size_for(card.name) > card.total) {
      if (too_small == nullptr || card.total > too_small->total) too_small = &card;
    } else if (cards.size() < queue::kMostCards) {
      cards.push_back(card.key);
    }
  }
  if (cards.size() >= count) return cards;
  if (visible < count || too_small == nullptr)
    throw Failure(fmt::format("--gpus {} can never fit: this command sees {}", count, gpus(visible)));
  throw Failure(
      fmt::format("a limit of {} on {} can never fit: {} has {} in all, which --limit 100% asks for",
                  format_bytes(*limit.size_for(too_small->name)), gpus(count), too_small->label(),
                  format_bytes(too_small->total)));
}

void check_total(queue::Applicant& applicant, const queue::Survey& survey, const queue::Wish& wish,
                 const Ceiling* ceiling) {
  const Bytes total = ceiling != nullptr ? ceiling->over_all_cards().size : kUnlimited;
  Bytes least = kUnlimited;
  for (const ledger::Key card : wish.cards)
    least = std::min(least, applicant.option_on(survey.gauge_of(card), {}).need);
  if (times(least, wish.count) <= total) return;
  throw Failure(fmt::format("{} on each of {} can never fit: {} allows you {} over all cards",
                            format_bytes(least), gpus(wish.count), kSiteFile, format_bytes(total)));
}

}  // namespace

void choose_cards(NewJob& job, const VisibleCards& cards, std::size_t count, std::uint64_t since_ns) {
  const Settings& settings = job.settings;
  if (settings.scope != Scope::job)
    throw Failure("--gpus claims one limit for this job alone, so it needs --scope job");
  if (!job.ledger) throw Failure("--gpus needs System V shared memory for the queue; see ipcs -lm");
  SiteWatch site(job.chain, [&] { return machine_with(cards.gauges()); });
  site.fit_to_machine();
  queue::Survey survey(cards.gauges());
  const queue::Wish wish{large_enough(survey.gauges(), settings.limit, count), count, settings.wait,
                         since_ns};
  const bool speaks = settings.log_level <= LogLevel::warn;
  queue::Status status(survey, settings.wait, speaks, [&](const std::string& line) {
    if (speaks) std::fputs(fmt::format("gpuguard: {}\n", line).c_str(), stderr);
  });
  const queue::Board board = queue::Board::own();
  queue::Applicant applicant(*job.ledger, job.chain, job.chain.innermost_job(),
                             [&] { site.follow_edits(&*job.ledger); });
  check_total(applicant, survey, wish, job.chain.ceiling());
  queue::Waiter waiter(board, applicant, survey, status, wish);
  const queue::Ending ending = waiter.wait();
  if (ending == queue::Ending::admitted) {
    cards.show_only(waiter.cards());
    return;
  }
  const char* advice = settings.wait.count() == 0 ? "add --wait to queue for it" : "--wait ran out";
  if (ending == queue::Ending::deadlocked) advice = "the jobs that hold it are waiting for this one";
  throw Failure(
      fmt::format("there is no room for {}; {}", what_is_wanted(waiter.scene().own(), survey), advice),
      who_holds_what(waiter.scene(), survey));
}

}  // namespace gpuguard::cli
