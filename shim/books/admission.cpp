#include "shim/books/admission.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "policy/site.h"
#include "shim/books/job.h"
#include "shim/loader/hook.h"
#include "shim/log/calls.h"

namespace gpuguard {
namespace {

Event refusal(Card& card, const char* call, Bytes requested) {
  std::array<Bytes, kKindNames.size()> held{};
  std::unique_lock locked(books().lock);
  for (std::size_t kind = 0; kind < held.size(); ++kind)
    held[kind] = card.budget.held(static_cast<Kind>(kind));
  const Bytes used = card.budget.used_by_job();
  locked.unlock();

  std::vector<std::string> parts;
  for (std::size_t kind = 0; kind < held.size(); ++kind) {
    if (held[kind] != 0) parts.push_back(fmt::format("{} {}", kKindNames[kind], format_bytes(held[kind])));
  }
  const Bytes limit = card.budget.limit();
  const std::string by_kind = fmt::format("{}", fmt::join(parts, ", "));
  // Under a site's ceiling, the user's other jobs may be the ones that hold the memory.
  const bool is_by_site = is_site_limit_binding(card);
  const std::string others = other_holders(is_by_site ? card.site_share.get() : card.share.get());
  return {.level = LogLevel::warn,
          .name = "refused",
          .message = fmt::format("{} refused: {} asked on {}, with {} in use of a limit of {} ({})", call,
                                 format_bytes(requested), label(card), format_bytes(used),
                                 format_bytes(limit), is_by_site ? kSiteFile : "GPUGUARD_LIMIT"),
          .fields = {{"call", call},
                     {"gpu", std::int64_t{card.ordinal()}},
                     {"uuid", card.facts.name.uuid},
                     {"requested", requested},
                     {"used", used},
                     {"limit", limit},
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
