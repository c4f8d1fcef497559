#include "shim/books/meter.h"

#include "shim/books/cards.h"
#include "shim/books/contexts.h"
#include "shim/books/job.h"
#include "shim/books/pools.h"
#include "shim/books/queued_frees.h"
#include "shim/books/streams.h"

namespace gpuguard {
namespace {

constexpr std::int64_t kMeasureEveryMs = 100;

// The charges that NVML's figure for a process includes, implicit memory aside.
Bytes resident(const Budget& budget) {
  return budget.held(Kind::linear) + budget.held(Kind::array) + budget.held(Kind::pool) +
         budget.held(Kind::mapped) + budget.held(Kind::graph);
}

struct Snapshot {
  explicit Snapshot(const Card& card)
      : explicit_bytes(resident(card.budget) + card.budget.in_transit()),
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

// A launch can enlarge every thread's stack, and the context keeps the larger reservation.
void notice_stack_growth(Card& card) {
  if (!is_current(card)) return;
  Context* created = created_context(current_handle());
  Context& context = created != nullptr ? *created : card.primary;
  const Bytes stack_size = current_stack_size();
  const Locked locked(books().lock);
  if (!context.is_live || stack_size <= context.stack_size) return;
  const Bytes before = std::exchange(context.stack_size, stack_size);
  if (before == 0) return;
  Estimates grown = context.estimates;
  grown.reserved += times(stack_size - before, card.facts.resident_threads);
  set_estimates(context, grown);
}

void measure_implicit(Card& card) {
  notice_stack_growth(card);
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
  if (figures) own.most = std::min(own.most, minus(figures->total, figures->free));

  const Bytes most_explicit = before.explicit_bytes + (after.turnover - before.turnover);
  const Bytes held = card.budget.held(Kind::implicit);
  // While other threads allocate and free, a reading can prove that there is more, but not that there is
  // less. Nor can one that NVML failed to give.
  const bool may_lower = was_quiet && is_listed == processes.has_value();
  // Small arrays may be overcharged. Offsetting that here would leave a gap once they are refunded.
  const Bytes least_explicit = minus(most_explicit, card.blocks_of(Kind::array).partly_filled() * kBlock);
  const Bytes guess = may_lower ? std::min(card.estimated, minus(own.most, least_explicit)) : held;
  card.budget.correct(Kind::implicit, held, std::max(guess, minus(own.least, most_explicit)));
}

// Needs the upkeep mutex.
void refresh(Card& card) {
  card.next_measurement_ms = card.is_measured ? coarse_time_ms() + kMeasureEveryMs : INT64_MAX;
  settle_pending_frees();
  reread_pools(card);
  if (card.is_measured) measure_implicit(card);
  sweep_job(card);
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

Bytes current_stack_size() {
  std::size_t size = 0;
  return driver().cuCtxGetLimit(&size, CU_LIMIT_STACK_SIZE) == CUDA_SUCCESS ? size : 0;
}

void set_estimates(Context& context, Estimates estimates) {
  Card& card = *context.card;
  const Bytes before = std::exchange(context.estimates, estimates).sum();
  card.estimated += estimates.sum() - before;
  // Where NVML shows this process, the estimate is kept only in case that stops.
  if (card.own_entry.is_known()) return;
  const Bytes held = card.budget.held(Kind::implicit);
  card.budget.correct(Kind::implicit, held, minus(held + estimates.sum(), before));
}

ImplicitChange::ImplicitChange() : context_(current_context()) {
  if (context_ == nullptr || !context_->card->is_measured) return;
  Card& card = *context_->card;
  {
    const Locked locked(books().lock);
    if (card.own_entry.is_known()) return;
    used_before_ = resident(card.budget);
  }
  const RelaxedCapture relaxed;
  before_ = real_figures(card);
}

// Runtimes load hundreds of libraries in a row, so NVML is asked once, by the next hook that needs to know.
void ImplicitChange::finish(auto update) {
  if (context_ == nullptr) return;
  Card& card = *context_->card;
  measure_soon(card);
  if (!before_) return;
  const RelaxedCapture relaxed;
  const auto after = real_figures(card);
  if (!after) return;
  const Locked locked(books().lock);
  // What our other threads took or freed meanwhile is charged already.
  const Bytes free_before = before_->free + used_before_;
  const Bytes free_after = after->free + resident(card.budget);
  Estimates estimates = context_->estimates;
  update(estimates, minus(free_before, free_after), minus(free_after, free_before));
  set_estimates(*context_, estimates);
}

void ImplicitChange::code_loaded() {
  finish([](Estimates& own, Bytes drop, Bytes) { own.code = estimate_code(own.code, drop); });
}

void ImplicitChange::code_unloaded() {
  finish([](Estimates& own, Bytes, Bytes rise) { own.code = minus(own.code, rise); });
}

void ImplicitChange::limit_set(CUlimit limit, Bytes value) {
  if (context_ == nullptr) return;
  // Other limits count something other than bytes.
  const Bytes most =
      limit == CU_LIMIT_STACK_SIZE ? times(value, context_->card->facts.resident_threads) : kGiB;
  const Bytes stack_size = current_stack_size();
  finish([&](Estimates& own, Bytes drop, Bytes rise) {
    // The driver takes these two only when a kernel first needs them, which no hook sees.
    if (limit == CU_LIMIT_MALLOC_HEAP_SIZE || limit == CU_LIMIT_PRINTF_FIFO_SIZE) {
      (limit == CU_LIMIT_MALLOC_HEAP_SIZE ? own.heap : own.printf_buffer) =
          round_up(std::min(value, context_->card->facts.total), kBlock);
      return;
    }
    own.reserved = minus(own.reserved + std::min(drop, round_up(most, kBlock)), rise);
    context_->stack_size = stack_size;
  });
}

}  // namespace gpuguard
