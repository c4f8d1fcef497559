#include "shim/tracking/meter.h"

#include <fmt/format.h>

#include <thread>

namespace gpuguard {
namespace {

constexpr std::int64_t kMeasureEveryMs = 100;

// The charges on a card at one moment. Two equal ones around a reading show that nothing changed meanwhile.
struct Snapshot {
  Snapshot(Trackers& trackers, Card& card, const Locked& locked)
      : explicit_bytes(card.budget(locked).resident() + card.budget(locked).in_transit()),
        turnover(card.budget(locked).turnover()),
        reservations(card.reservations(locked).made),
        is_settled(reservations == card.reservations(locked).ended && card.budget(locked).in_transit() == 0 &&
                   trackers.cards.releases_under_way(locked) == 0 &&
                   !trackers.queued_frees.is_any_pending()) {}

  bool operator==(const Snapshot&) const = default;

  Bytes explicit_bytes;
  Bytes turnover;
  std::uint64_t reservations;
  bool is_settled;
};

Context* current_context_on(Trackers& trackers, Card& card) {
  if (!trackers.cuda.is_current(card.ordinal())) return nullptr;
  CUcontext handle = trackers.cuda.current_handle();
  const Locked locked(trackers.lock);
  Context* created = trackers.contexts.created(handle, locked);
  return created != nullptr ? created : &trackers.contexts.primary(card, locked).context;
}

}  // namespace

void Meter::measure_implicit(Card& card, const HandlesHeld& held) {
  Trackers& trackers = trackers_;
  ImplicitMemory& implicit = trackers.implicit;
  Context* context = current_context_on(trackers, card);
  const Bytes stack_size = context != nullptr ? trackers.cuda.stack_size() : 0;
  const auto [before, is_listed] = [&] {
    const Locked locked(trackers.lock);
    if (context != nullptr) implicit.notice_stack_size(*context, stack_size, locked);
    return std::pair(Snapshot(trackers, card, locked), !implicit.own_entry(card, locked).is_lost());
  }();

  const auto processes = is_listed ? trackers.cuda.nvml().processes(card.facts.name.uuid) : std::nullopt;
  const auto figures = trackers.cuda.real_figures(card.ordinal());
  trackers.pools.reread(card, held);

  const Locked locked(trackers.lock);
  Budget& budget = card.budget(locked);
  const Snapshot after(trackers, card, locked);
  const bool was_quiet = before.is_settled && before == after;
  const Bytes surely_held = was_quiet ? before.explicit_bytes - budget.held(Kind::array) : 0;
  Range own = processes ? implicit.own_entry(card, locked).narrow(*processes, surely_held) : Range{};
  if (figures) {
    const Bytes in_use = minus(figures->total, figures->free);
    own.most = std::min(own.most, in_use);
    if (was_quiet && context != nullptr) implicit.notice_deferred(*context, in_use, locked);
  }

  const Bytes most_explicit = before.explicit_bytes + (after.turnover - before.turnover);
  // While other threads allocate and free, a reading can prove that there is more, but not that there is
  // less. Nor can one that NVML failed to give.
  const bool may_lower = was_quiet && is_listed == processes.has_value();
  // Small arrays may be overcharged. Offsetting that here would leave a gap once they are refunded.
  const Bytes least_explicit = minus(most_explicit, trackers.allocations.array_margin(card, locked));
  const Bytes charged = budget.held(Kind::implicit);
  const Bytes guess =
      may_lower ? std::min(implicit.estimated(card, locked), minus(own.most, least_explicit)) : charged;
  budget.correct(Kind::implicit, charged, std::max(guess, minus(own.least, most_explicit)));
}

// Memory that no call asked for cannot be refused, but it should not pass the limit in silence.
void Meter::warn_if_newly_overdrawn(Card& card, Outbox& events) {
  const Locked locked(trackers_.lock);
  Budget& budget = card.budget(locked);
  if (!trackers_.implicit.has_grown(card, locked) || budget.in_transit() != 0 || !budget.is_overdrawn())
    return;
  const ledger::Balance balance = card.share(locked).tightest();
  events.add(Notice{
      LogLevel::warn, "hole",
      fmt::format(
          "{} has {} in use of a limit of {}: code, kernels' own memory and other APIs have grown to {} with "
          "the contexts, and cannot be refused; new allocations are refused until it fits again",
          card.facts.label(), format_bytes(budget.used() + balance.others), format_bytes(balance.limit),
          format_bytes(budget.held(Kind::implicit))),
      card.facts.label()});
}

void Meter::follow_ledger(Card& card, Outbox& events) {
  trackers_.sweep(card);
  const Locked locked(trackers_.lock);
  card.budget(locked).follow_limit();
  if (card.share(locked).is_left_out()) {
    events.add(Notice{LogLevel::warn, "ledger",
                      "the ledger is full, so this job's other processes cannot see what this one holds",
                      ""});
  }
}

void Meter::measure(Card& card, const HandlesHeld& held, Outbox& events) {
  const RelaxedCapture relaxed(trackers_.cuda);
  card.measure_at(card.is_measured ? coarse_time_ms() + kMeasureEveryMs : INT64_MAX);
  trackers_.queued_frees.settle(held);
  trackers_.pools.reread(card, held);
  if (!card.is_measured) return;
  follow_ledger(card, events);
  measure_implicit(card, held);
  warn_if_newly_overdrawn(card, events);
}

void Meter::measure_unless_busy(Card& card, Outbox& events) {
  trackers_.accounts.follow_site_file(events);
  if (const auto held = HandlesHeld::try_lock(trackers_.handles)) measure(card, *held, events);
}

Bytes Meter::current_use(Card& card, Outbox& events) {
  measure_if_due(card, events);
  if (trackers_.pools.has_any() || trackers_.queued_frees.is_any_pending()) {
    if (const auto held = HandlesHeld::try_lock(trackers_.handles)) {
      const RelaxedCapture relaxed(trackers_.cuda);
      trackers_.queued_frees.settle(*held);
      trackers_.pools.reread(card, *held);
    }
  }
  return trackers_.used_by_live_job(card);
}

bool Meter::await_room_in_doubt(Card& card, std::int64_t deadline_ms) {
  const auto is_in_doubt = [&] {
    trackers_.sweep(card);
    return card.share(Locked(trackers_.lock)).is_room_in_doubt();
  };
  bool has_waited = false;
  for (; card.is_measured && is_in_doubt() && coarse_time_ms() < deadline_ms; has_waited = true) {
    const Uncancellable uncancellable;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return has_waited;
}

bool Meter::await_undecided_rivals(Card& card) {
  constexpr std::int64_t kLongestWaitMs = 100;
  if (!card.is_measured || !card.share(Locked(trackers_.lock)).take_undecided()) return false;
  await_room_in_doubt(card, coarse_time_ms() + kLongestWaitMs);
  return true;
}

void Meter::expect_deferred_memory(const Context* context, Outbox& events) {
  if (context == nullptr) return;
  Card& card = *context->card;
  if (trackers_.implicit.own_entry(card, Locked(trackers_.lock)).is_known()) return;
  measure_if_due(card, events);
  trackers_.implicit.expect_deferred(card, coarse_time_ms() + kMeasureEveryMs, Locked(trackers_.lock));
}

void Meter::count_new_stream() {
  const Locked locked(trackers_.lock);
  std::uint64_t& destroyed = streams_destroyed_[locked];
  if (std::exchange(destroyed, minus(destroyed, 1)) != 0) return;
  for (Card* card : trackers_.cards.all()) card->measure_soon();
}

}  // namespace gpuguard
