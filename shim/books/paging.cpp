#include "shim/books/paging.h"

#include <fmt/format.h>

#include "policy/growth.h"
#include "shim/books/addresses.h"
#include "shim/books/streams.h"

namespace gpuguard {

bool should_page(Card& card, Bytes size) {
  const RelaxedCapture relaxed;
  const auto real = real_figures(card);
  if (!real || !is_arena(size, card.view().shown(*real, current_use(card)).free)) return false;
  if (!card.facts.can_page) {
    session().log.say_once(
        LogLevel::warn, "growth", label(card),
        fmt::format("{} cannot page on demand, so GPUGUARD_GROWTH=paged behaves as on", label(card)));
    return false;
  }
  // Beyond what is free, touching it would thrash the card instead of failing. Earlier arenas may be
  // untouched.
  const Locked locked(books().lock);
  return size <= minus(real->free, card.budget.held(Kind::paged));
}

void report_paged(const Card& card, Bytes size) {
  session().log.say(LogLevel::info, "growth",
                    fmt::format("growth: an arena of {} on {} is paged, and takes memory as it is touched",
                                format_bytes(size), label(card)));
}

void explain_if_paged(CUdeviceptr address) {
  if (!is_inside(address, Kind::paged)) return;
  session().log.say_once(
      LogLevel::error, "growth", "ipc",
      "cuIpcGetMemHandle failed because GPUGUARD_GROWTH=paged made this block managed memory, "
      "which cannot be shared that way; use GPUGUARD_GROWTH=on");
}

}  // namespace gpuguard
