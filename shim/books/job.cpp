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
std::string ledger_for(const CardName& card, Bytes limit) {
  return ledger::ledger_name(session().job.key, limit,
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
  const CardFacts& facts = card.facts;
  const Bytes limit = card.first_view.limit;
  card.share = std::make_unique<ledger::Share>(
      ledger::Address{session().state_folder, ledger_for(facts.name, limit)},
      ledger::Description{field_of<136>(session().job.label), field_of<48>(facts.name.uuid),
                          facts.name.ordinal, facts.total, limit},
      ledger::Member{getpid(), field_of<28>(program_invocation_short_name)});
  card.budget.share_through(*card.share);
  card.budget.follow_limit();
}

void leave_job() {
  // exit may be called from a signal handler that interrupted the holder.
  const std::unique_lock locked(books().lock, std::try_to_lock);
  for (const Card* card = books().cards; locked && card != nullptr; card = card->next) {
    if (card->share) card->share->remove_if_last();
  }
}

void sweep_job(Card& card) {
  if (!card.share) return;
  std::unique_lock locked(books().lock);
  card.share->sweep();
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
  const std::string problem = card.share ? card.share->take_problem() : "";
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
}

std::string other_holders(const Card& card) {
  constexpr std::size_t kMostNamed = 8;
  auto account = card.share
                     ? ledger::read_account(session().state_folder, geteuid(), card.share->address().name)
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
