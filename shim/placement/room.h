// The ways to make room before a refusal, in the order in which they are tried.
#pragma once

#include "shim/tracking/admission.h"

namespace gpuguard {

inline std::vector<WayToMakeRoom> ways_to_make_room(Trackers& trackers, Meter& meter) {
  const auto await_other_processes = [&](Card& card, const HandlesHeld&, Outbox&) {
    constexpr std::int64_t kLongestWaitMs = 2000;
    meter.await_room_in_doubt(card, coarse_time_ms() + kLongestWaitMs);
  };
  const auto await_queued_frees = [&](Card&, const HandlesHeld& held, Outbox&) {
    trackers.queued_frees.wait_and_settle(held);
  };
  const auto trim_pools = [&](Card& card, const HandlesHeld& held, Outbox&) {
    if (!trackers.captures.is_any_open()) trackers.pools.trim(card, held);
  };
  const auto measure = [&](Card& card, const HandlesHeld& held, Outbox& events) {
    meter.measure(card, held, events);
  };
  return {await_other_processes, await_queued_frees, trim_pools, measure};
}

}  // namespace gpuguard
