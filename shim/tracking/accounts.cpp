#include "shim/tracking/accounts.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <system_error>

#include "policy/base/files.h"
#include "policy/base/uncancellable.h"
#include "policy/settings/site_file.h"

namespace gpuguard {
namespace {

// NVML leaves out the cards that a control group hides, and the driver's folder leaves out MIG instances.
std::vector<CardName> cards_on_machine(const NvmlReader& nvml) {
  std::vector<CardName> cards = nvml.cards();
  int index = 0;
  for (const std::string& path : matching("/proc/driver/nvidia/gpus", "*/information"))
    cards.push_back({index++, value_after(read_file(path).value_or(""), "GPU UUID:").value_or("")});
  return cards;
}

bool is_cut_off_from(const Job& job) {
  std::uint32_t roots = job.ipc_namespace;
  if (is_still_running(job.root, job.since_ns)) {
    if (owner_of(job.root).value_or(getuid()) != getuid()) return true;
    if (roots == 0) roots = namespace_of("ipc", std::to_string(job.root));
  }
  const std::uint32_t own = namespace_of("ipc");
  return roots != 0 && own != 0 && roots != own;
}

}  // namespace

Accounts::Accounts(Cuda& cuda, const Settings& settings, const Chain& chain)
    : cuda_(cuda),
      settings_(settings),
      first_chain_(chain),
      are_kept_(settings.errors.empty() &&
                (chain.has_limit() || chain.is_enclosed() || settings.wants_figures())) {}

void Accounts::check_sites_cards(Opened& opened) {
  const Limit& ceiling = settings_.site_limit;
  if (!ceiling.names_cards()) return;
  const auto cards = cards_on_machine(cuda_.nvml());
  std::vector<std::string> strays;
  opened.chain.replace_ceiling(ceiling.on_machine(cards, strays));
  if (cards.empty() || strays.empty()) return;
  opened.warnings.emplace_back(
      LogLevel::warn, "setting",
      fmt::format("{} gives a limit to {}, which is no card of this machine, so it applies to any card "
                  "that has no other; nvidia-smi -L lists the cards",
                  kSiteFile, fmt::join(strays, " and ")));
}

void Accounts::open_ledger(Opened& opened) {
  try {
    opened.chain.join_live_runs(opened.ledger.emplace(ledger::Ledger::own()));
  } catch (const std::system_error& problem) {
    if (!opened.chain.has_limit()) return;
    opened.warnings.emplace_back(
        LogLevel::warn, "ledger",
        fmt::format("the ledger needs System V shared memory ({}), so this process keeps its own limit, "
                    "and does not share it with its job; see ipcs -lm",
                    problem.what()));
  }
  for (const Account& account : opened.chain.accounts()) {
    if (account.is_persons || !account.limits.front().limit.is_set() || !is_cut_off_from(account.job))
      continue;
    opened.warnings.emplace_back(
        LogLevel::warn, "hole",
        fmt::format(
            "this process has another user or IPC namespace than job {}, so it gets that job's limit a "
            "second time; start the job where the change is made",
            account.label));
  }
}

Accounts::Opened& Accounts::open(Outbox& events) {
  const auto make = [&] {
    const Uncancellable uncancellable;
    auto opened = std::make_unique<Opened>(Opened{first_chain_});
    check_sites_cards(*opened);
    if (settings_.may_write_files) open_ledger(*opened);
    return opened;
  };
  return opened_.get(make, [&](const Opened& opened) {
    for (const Notice& warning : opened.warnings) events.add(warning);
  });
}

std::unique_ptr<ledger::Share> Accounts::share_on(const CardName& card, Bytes total, Outbox& events) {
  if (!are_kept_) return nullptr;
  auto& [chain, ledger, warnings] = open(events);
  return std::make_unique<ledger::Share>(ledger ? &*ledger : nullptr, chain, card, total);
}

void Accounts::record_membership() {
  auto& [chain, ledger, warnings] = *opened_.peek();
  if (!ledger) return;
  const Uncancellable uncancellable;
  ledger->insert((*ledger)->holdings, chain.holding_on(ledger::kNoCard, *ledger));
  chain.record_runs(*ledger);
}

}  // namespace gpuguard
