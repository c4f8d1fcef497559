#include "shim/placement/paging.h"

#include <fmt/format.h>

#include "policy/settings/growth.h"

namespace gpuguard {

bool should_page(Tracking& tracking, Card& card, Bytes size, Outbox& events) {
  const RelaxedCapture relaxed(tracking.cuda);
  const auto real = tracking.cuda.real_figures(card.ordinal());
  if (!real || !is_arena(size, card.view().shown(*real, tracking.meter.current_use(card, events)).free))
    return false;
  if (!card.facts.can_page) {
    const std::string label = card.facts.label();
    events.add(Notice{LogLevel::warn, "growth",
                      label + " cannot page on demand, so GPUGUARD_GROWTH=paged behaves as on", label});
    return false;
  }
  // Beyond what is free, touching it would thrash the card instead of failing. Earlier arenas may be
  // untouched.
  return size <= minus(real->free, card.budget(Locked(tracking.lock)).held(Kind::paged));
}

void note_paged(const Card& card, Bytes size, Outbox& events) {
  events.add(Notice{LogLevel::info, "growth",
                    fmt::format("growth: an arena of {} on {} is paged, and takes memory as it is touched",
                                format_bytes(size), card.facts.label())});
}

void explain_if_paged(Trackers& trackers, CUdeviceptr address, Outbox& events) {
  if (!trackers.allocations.is_inside(address, Kind::paged, Locked(trackers.lock))) return;
  events.add(Notice{LogLevel::error, "growth",
                    "cuIpcGetMemHandle failed because GPUGUARD_GROWTH=paged made this block managed memory, "
                    "which cannot be shared that way; use GPUGUARD_GROWTH=on",
                    "ipc"});
}

}  // namespace gpuguard
