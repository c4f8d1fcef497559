#include "shim/books/accounts.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <system_error>
#include <thread>

#include "policy/clock.h"
#include "policy/files.h"
#include "policy/site_file.h"
#include "policy/uncancellable.h"
#include "shim/books/cards.h"

namespace gpuguard {
namespace {

// NVML leaves out the cards that a control group hides, and the driver's folder leaves out MIG instances.
std::vector<CardName> cards_on_machine() {
  std::vector<CardName> cards = books().nvml.get().cards();
  int index = 0;
  for (const std::string& path : matching("/proc/driver/nvidia/gpus", "*/information"))
    cards.push_back({index++, value_after(read_file(path).value_or(""), "GPU UUID:").value_or("")});
  return cards;
}

void check_sites_cards(Accounts& accounts) {
  const Limit& ceiling = session().settings.site_limit;
  if (!ceiling.names_cards()) return;
  const auto cards = cards_on_machine();
  std::vector<std::string> strays;
  accounts.chain.replace_ceiling(ceiling.on_machine(cards, strays));
  if (cards.empty() || strays.empty()) return;
  accounts.warnings.emplace_back(
      "setting",
      fmt::format("{} gives a limit to {}, which is no card of this machine, so it applies to any card "
                  "that has no other; nvidia-smi -L lists the cards",
                  kSiteFile, fmt::join(strays, " and ")));
}

bool is_cut_off_from(const Job& job) {
  std::uint32_t roots = job.ipc_namespace;
  if (roots == 0 && is_still_running(job.root, job.since_ns))
    roots = namespace_of("ipc", std::to_string(job.root));
  const std::uint32_t own = namespace_of("ipc");
  return roots != 0 && own != 0 && roots != own;
}

void open_ledger(Accounts& accounts) {
  try {
    accounts.chain.join_live_runs(accounts.ledger.emplace(ledger::Ledger::own()));
  } catch (const std::system_error& problem) {
    if (!accounts.chain.has_limit()) return;
    accounts.warnings.emplace_back(
        "ledger",
        fmt::format("the ledger needs System V shared memory ({}), so this process keeps its own limit, "
                    "and does not share it with its job; see ipcs -lm",
                    problem.what()));
  }
  for (const Account& account : accounts.chain.accounts()) {
    if (account.is_persons || !account.limits.front().limit.is_set() || !is_cut_off_from(account.job))
      continue;
    accounts.warnings.emplace_back(
        "hole",
        fmt::format("this process has another IPC namespace than job {}, so it gets that job's limit a "
                    "second time; let it share the namespace",
                    account.label));
  }
}

}  // namespace

Accounts::Accounts() : chain(session().chain) {
  const Uncancellable uncancellable;
  check_sites_cards(*this);
  if (session().settings.may_write_files) open_ledger(*this);
}

Accounts& accounts() {
  return session().accounts.get([](const Accounts& opened) {
    for (const auto& [event, message] : opened.warnings) session().log.say(LogLevel::warn, event, message);
  });
}

bool keeps_accounts() {
  const Session& current = session();
  return current.settings.errors.empty() &&
         (current.chain.has_limit() || current.chain.is_enclosed() || current.settings.wants_figures());
}

std::unique_ptr<ledger::Share> share_on(const CardName& card, Bytes total) {
  if (!keeps_accounts()) return nullptr;
  auto& [chain, ledger, warnings] = accounts();
  return std::make_unique<ledger::Share>(ledger ? &*ledger : nullptr, chain, card, total);
}

void record_membership() {
  if (!keeps_accounts() || !accounts().ledger) return;
  auto& [chain, ledger, warnings] = accounts();
  const Uncancellable uncancellable;
  const Locked locked(books().lock);
  ledger->insert((*ledger)->holdings, chain.holding_on(ledger::kNoCard, *ledger));
  chain.record_runs(*ledger);
}

void sweep_job(Card& card) {
  if (!card.share) return;
  std::unique_lock locked(books().lock);
  card.share->sweep();
  card.budget.follow_limit();
  const bool is_left_out = card.share->is_left_out();
  locked.unlock();
  if (is_left_out) {
    session().log.say_once(
        LogLevel::warn, "ledger", "",
        "the ledger is full, so this job's other processes cannot see what this one holds");
  }
}

bool await_room_in_doubt(Card& card, std::int64_t deadline_ms) {
  for (bool has_waited = false;; has_waited = true) {
    sweep_job(card);
    std::unique_lock locked(books().lock);
    if (!card.share || !card.share->is_room_in_doubt() || coarse_time_ms() >= deadline_ms) return has_waited;
    locked.unlock();
    const Uncancellable uncancellable;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

void follow_job_limit(Card& card) {
  const Locked locked(books().lock);
  card.budget.follow_limit();
}

void count_refusal(Card& card, Bytes size) {
  const Locked locked(books().lock);
  if (card.share) card.share->count_refusal(size);
}

}  // namespace gpuguard
