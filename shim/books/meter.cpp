#include "shim/books/meter.h"

#include <fmt/format.h>

#include "shim/books/accounts.h"
#include "shim/books/cards.h"
#include "shim/books/contexts.h"
#include "shim/books/estimates.h"
#include "shim/books/pools.h"
#include "shim/books/queued_frees.h"
#include "shim/books/streams.h"

namespace gpuguard {
namespace {

struct Snapshot {
  explicit Snapshot(const Card& card)
      : explicit_bytes(card.budget.resident() + card.budget.in_transit()),
        turnover(card.budget.turnover()),
        reservations(card.reservations_made),
        is_settled(reservations == card.reservations_ended && card.budget.in_transit() == 0 &&
                   books().releases_under_way == 0 && !books().has_pending_frees) {}

  bool operator==(const Snapshot&) const = default;

  Bytes explicit_bytes;
  Bytes turnover;
  std::uint64_t reservations;
  bool is_settled;
};

bool is_current(const Card& card) {
  CUdevice device = -1;
  return current_handle() != nullptr && driver().cuCtxGetDevice(&device) == CUDA_SUCCESS &&
         device == card.ordinal();
}

// It learns no context, since that would measure.
Context* current_context_on(Card& card) {
  if (!is_current(card)) return nullptr;
  Context* created = created_context(current_handle());
  return created != nullptr ? created : &card.primary;
}

void measure_implicit(Card& card) {
  Context* context = current_context_on(card);
  if (context != nullptr) notice_stack_growth(*context);
  std::unique_lock locked(books().lock);
  const Snapshot before(card);
  const bool is_listed = !card.own_entry.is_lost();
  locked.unlock();

  const auto processes = is_listed ? books().nvml.get().processes(card.facts.name.uuid) : std::nullopt;
  const auto figures = real_figures(card);
  reread_pools(card);

  locked.lock();
  const Snapshot after(card);
  const bool was_quiet = before.is_settled && before == after;
  const Bytes surely_held = was_quiet ? before.explicit_bytes - card.budget.held(Kind::array) : 0;
  Range own = processes ? card.own_entry.narrow(*processes, surely_held) : Range{};
  if (figures) {
    const Bytes in_use = minus(figures->total, figures->free);
    own.most = std::min(own.most, in_use);
    if (was_quiet && context != nullptr) notice_late_memory(*context, in_use);
  }

  const Bytes most_explicit = before.explicit_bytes + (after.turnover - before.turnover);
  // While other threads allocate and free, a reading can prove that there is more, but not that there is
  // less. Nor can one that NVML failed to give.
  const bool may_lower = was_quiet && is_listed == processes.has_value();
  // Small arrays may be overcharged. Offsetting that here would leave a gap once they are refunded.
  const Bytes least_explicit = minus(most_explicit, card.blocks_of(Kind::array).partly_filled() * kBlock);
  const Bytes held = card.budget.held(Kind::implicit);
  const Bytes guess = may_lower ? std::min(card.estimated, minus(own.most, least_explicit)) : held;
  card.budget.correct(Kind::implicit, held, std::max(guess, minus(own.least, most_explicit)));
}

// Memory that no call asked for cannot be refused, but it should not pass the limit in silence.
void warn_if_newly_overdrawn(Card& card) {
  std::unique_lock locked(books().lock);
  const Bytes implicit = card.budget.held(Kind::implicit);
  const bool has_grown = std::exchange(card.implicit_when_measured, implicit) < implicit;
  if (!has_grown || card.budget.in_transit() != 0 || !card.budget.is_overdrawn()) return;
  const ledger::Balance balance = card.share->tightest();
  const Bytes used = card.budget.used() + balance.others;
  locked.unlock();
  session().log.say_once(
      LogLevel::warn, "hole", label(card),
      fmt::format(
          "{} has {} in use of a limit of {}: code, kernels' own memory and other APIs have grown to {} with "
          "the contexts, and cannot be refused; new allocations are refused until it fits again",
          label(card), format_bytes(used), format_bytes(balance.limit), format_bytes(implicit)));
}

// Needs the upkeep mutex.
void refresh(Card& card) {
  card.next_measurement_ms = card.is_measured ? coarse_time_ms() + kMeasureEveryMs : INT64_MAX;
  settle_pending_frees();
  reread_pools(card);
  sweep_job(card);
  if (!card.is_measured) return;
  measure_implicit(card);
  warn_if_newly_overdrawn(card);
}

}  // namespace

void measure(Card& card) {
  const std::lock_guard upkeep(books().upkeep);
  const RelaxedCapture relaxed;
  refresh(card);
}

void measure_unless_busy(Card& card) {
  const std::unique_lock upkeep(books().upkeep, std::try_to_lock);
  if (!upkeep) return;
  const RelaxedCapture relaxed;
  refresh(card);
}

Bytes current_use(Card& card) {
  measure_if_due(card);
  if (card.has_pools || books().has_pending_frees) {
    if (const std::unique_lock upkeep{books().upkeep, std::try_to_lock}) {
      const RelaxedCapture relaxed;
      settle_pending_frees();
      reread_pools(card);
    }
  }
  const Locked locked(books().lock);
  return card.budget.used_by_job(/*forgets_the_dead=*/true);
}

void make_room(Card& card) {
  constexpr std::int64_t kLongestWaitMs = 2000;
  await_room_in_doubt(card, coarse_time_ms() + kLongestWaitMs);
  const std::lock_guard upkeep(books().upkeep);
  const RelaxedCapture relaxed;
  if (!books().is_capturing) {
    wait_for_frees();
    trim_pools(card);
  }
  refresh(card);
}

std::optional<MemoryFigures> real_figures(const Card& card) {
  std::size_t free = 0;
  std::size_t total = 0;
  if (!is_current(card) || driver().cuMemGetInfo_v2(&free, &total) != CUDA_SUCCESS) return std::nullopt;
  return MemoryFigures{free, total};
}

}  // namespace gpuguard
