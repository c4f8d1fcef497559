#include "shim/books/admission.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "policy/site_file.h"
#include "shim/books/accounts.h"
#include "shim/loader/hook.h"
#include "shim/log/calls.h"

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

// Where to go to change an account's limit.
std::string source_of(const Account* account) {
  if (account != nullptr && account->is_persons) return kSiteFile;
  if (account == nullptr || account == &own_job()) return "GPUGUARD_LIMIT";
  return fmt::format("job {}, which this one runs in", account->label);
}

Event refusal(Card& card, const char* call, Bytes requested) {
  std::array<Bytes, kKindNames.size()> held{};
  std::unique_lock locked(books().lock);
  for (std::size_t kind = 0; kind < held.size(); ++kind)
    held[kind] = card.budget.held(static_cast<Kind>(kind));
  const auto [account, limit, by_others] = card.share ? card.share->tightest() : ledger::Balance{};
  const Bytes used = card.budget.used() + by_others;
  const auto holders = card.share ? card.share->holders_in(*account) : std::vector<ledger::Holder>{};
  locked.unlock();

  std::vector<std::string> parts;
  for (std::size_t kind = 0; kind < held.size(); ++kind) {
    if (held[kind] != 0) parts.push_back(fmt::format("{} {}", kKindNames[kind], format_bytes(held[kind])));
  }
  const std::string by_kind = fmt::format("{}", fmt::join(parts, ", "));
  const std::string others = list_of(holders);
  return {.level = LogLevel::warn,
          .name = "refused",
          .message = fmt::format("{} refused: {} asked on {}, with {} in use of a limit of {} ({})", call,
                                 format_bytes(requested), label(card), format_bytes(used),
                                 format_bytes(limit), source_of(account)),
          .fields = {{"call", call},
                     {"gpu", std::int64_t{card.ordinal()}},
                     {"uuid", card.facts.name.uuid},
                     {"requested", requested},
                     {"used", used},
                     {"limit", limit},
                     {"account", account != nullptr ? account->label : ""},
                     {"held", by_kind},
                     {"others", others}},
          .notes = {{"held", by_kind}, {"others", others}},
          .stack = Stack::capture()};
}

}  // namespace

CUresult refuse(Card& card, Bytes requested) {
  count_refusal(card, requested);
  if (books().trace) Trace::refused(card, requested);
  own_refusal.limit = card.budget.limit();
  const char* call = active_hook(Api::driver)->base;
  session().log.write_folded(LogLevel::warn, fmt::format("{} was refused on GPU {}", call, card.ordinal()),
                             requested, [&] { return refusal(card, call, requested); });
  return CUDA_ERROR_OUT_OF_MEMORY;
}

}  // namespace gpuguard
