// Measures what changes with no allocation call: implicit memory, pools' reserves, and the job's other
// processes.
#pragma once

#include "shim/tracking/trackers.h"

namespace gpuguard {

class Meter {
 public:
  explicit Meter(Trackers& trackers) : trackers_(trackers) {}

  void measure(Card& card, const HandlesHeld& held, Outbox& events);
  // It leaves that to the next call if another thread is measuring.
  void measure_if_due(Card& card, Outbox& events) {
    if (card.is_measurement_due(coarse_time_ms())) [[unlikely]]
      measure_unless_busy(card, events);
  }

  // What the job has in use on the card, as up to date as a memory query needs it.
  Bytes current_use(Card& card, Outbox& events);

  // Waits for other processes whose claims are about to fall. Returns whether there were any.
  bool await_room_in_doubt(Card& card, std::int64_t deadline_ms);
  // The same for those whose own requests raced this process's. If there were any, it may try again.
  bool await_undecided_rivals(Card& card);

  // Before a call whose cost is small or comes later. `context` is the current one, or null.
  void expect_deferred_memory(const Context* context, Outbox& events);
  // PyTorch makes 128 streams at once, so more than ever before has the next hook measure. A program that
  // keeps replacing its streams is spared that.
  void count_new_stream();
  void count_destroyed_stream() { ++streams_destroyed_[Locked(trackers_.lock)]; }

 private:
  void measure_unless_busy(Card& card, Outbox& events);
  void follow_ledger(Card& card, Outbox& events);
  void measure_implicit(Card& card, const HandlesHeld& held);
  void warn_if_newly_overdrawn(Card& card, Outbox& events);

  Trackers& trackers_;
  UnderLock<std::uint64_t> streams_destroyed_;  // and not yet replaced
};

}  // namespace gpuguard
