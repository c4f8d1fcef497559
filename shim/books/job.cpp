#include "shim/books/job.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>

#include "shim/books/cards.h"
#include "shim/environment.h"

namespace gpuguard {
namespace {

Launch launch_with(std::span<char* const> arguments) {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return {arguments, geteuid(), getpid(), getpgrp(), static_cast<std::uint64_t>(now.count()), [] {
            return isatty(STDIN_FILENO) != 0;
          }};
}

// CUDA and NVML label a MIG instance's UUID differently, so the label is left out.
std::string ledger_for(const CardName& card, Bytes limit, const std::string& key = session().job.key) {
  return ledger::ledger_name(key, limit,
                             card.uuid.size() > 4 ? card.uuid.substr(4) : std::to_string(card.ordinal));
}

template <std::size_t Size>
std::array<char, Size> field_of(std::string_view text) {
  std::array<char, Size> field{};
  text.copy(field.data(), Size - 1);
  return field;
}

}  // namespace

void mark_process_tree(std::span<char* const> arguments) {
  const auto inherited = environment_value(kTreeVariable);
  const std::string marker = tree_marker(inherited, launch_with(arguments));
  if (marker != inherited) set_environment(kTreeVariable, marker.c_str());
}

JobName own_job(const Settings& settings) {
  const Launch self = launch_with({&program_invocation_name, 1});
  return job_of(settings, environment_value(kTreeVariable), tree_marker("", self));
}

void join_job(Card& card) {
  const Settings& settings = session().settings;
  const CardFacts& facts = card.facts;
  const auto join = [&](const std::string& base, const std::string& file, const std::string& label,
                        Bytes limit) {
    return std::make_unique<ledger::Share>(
        ledger::Address{base, file},
        ledger::Description{field_of<136>(label), field_of<48>(facts.name.uuid), facts.name.ordinal,
                            facts.total, limit},
        ledger::Member{getpid(), field_of<28>(program_invocation_short_name)});
  };
  if (!settings.may_write_files) return;
  const Bytes limit = settings.limit.for_card(facts.name, facts.total);
  card.share = join(session().state_folder, ledger_for(facts.name, limit), session().job.label, limit);
  card.budget.share_through(*card.share);
  if (const Bytes ceiling = settings.site_limit.for_card(facts.name, facts.total); ceiling != kUnlimited) {
    card.site_share =
        join(settings.site_state_folder, ledger_for(facts.name, 0, "site"), kSiteLabel, ceiling);
    card.budget.stay_under(*card.site_share, ceiling);
  }
  card.budget.follow_limit();
}

void leave_job() {
  // exit may be called from a signal handler that interrupted the holder.
  const std::unique_lock locked(books().lock, std::try_to_lock);
  for (const Card* card = books().cards; locked && card != nullptr; card = card->next) {
    if (card->share) card->share->remove_if_last();
    if (card->site_share) card->site_share->remove_if_last();
  }
}

void sweep_job(Card& card) {
  if (!card.share) return;
  std::unique_lock locked(books().lock);
  card.share->sweep();
  if (card.site_share) card.site_share->sweep();
  card.budget.follow_limit();
  locked.unlock();
  report_ledger_problem(card);
}

void follow_job_limit(Card& card) {
  const Locked locked(books().lock);
  card.budget.follow_limit();
}

void report_ledger_problem(Card& card) {
  std::unique_lock locked(books().lock);
  std::string problem = card.share ? card.share->take_problem() : "";
  if (problem.empty() && card.site_share) problem = card.site_share->take_problem();
  locked.unlock();
  if (problem.empty() || !card.view().is_limited()) return;
  session().log.say_once(
      LogLevel::warn, "ledger", "",
      problem +
          "; this process keeps its own limit, and does not share it with its job (see GPUGUARD_STATE_DIR)");
}

void count_refusal(Card& card, Bytes size) {
  const Locked locked(books().lock);
  if (card.share) card.share->count_refusal(size);
  if (card.site_share) card.site_share->count_refusal(size);
}

bool is_site_limit_binding(const Card& card) {
  const Locked locked(books().lock);
  if (!card.site_share) return !card.share && session().settings.site_limit.is_set();
  const Bytes ceiling = session().settings.site_limit.for_card(card.facts.name, card.facts.total);
  return minus(ceiling, card.site_share->held_by_others()) <
         minus(card.share->limit(), card.share->held_by_others());
}

std::string other_holders(const ledger::Share* share) {
  constexpr std::size_t kMostNamed = 8;
  auto account = share != nullptr
                     ? ledger::read_account(share->address().base, geteuid(), share->address().name)
                     : std::nullopt;
  if (!account) return "";
  std::erase_if(account->holders,
                [](const ledger::Holder& holder) { return holder.used == 0 || holder.pid == getpid(); });
  std::vector<std::string> names;
  for (const auto& holder : account->holders) {
    if (names.size() == kMostNamed) {
      names.push_back(fmt::format("and {} more", account->holders.size() - kMostNamed));
      break;
    }
    names.push_back(fmt::format("pid {} ({}) {}", holder.pid, holder.name, format_bytes(holder.used)));
  }
  return fmt::format("{}", fmt::join(names, ", "));
}

std::optional<ledger::Account> account_of_job(const CardName& card, Bytes limit) {
  return ledger::read_account(session().state_folder, geteuid(), ledger_for(card, limit));
}

}  // namespace gpuguard
