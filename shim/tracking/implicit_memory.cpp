#include "shim/tracking/implicit_memory.h"

#include "policy/memory/blocks.h"

namespace gpuguard {

void ImplicitMemory::set(Context& context, Estimates estimates, const Locked& locked) {
  OnCard& on_card = cards_[locked][*context.card];
  const Bytes before = std::exchange(context.state[locked].estimates, estimates).sum();
  on_card.estimated += estimates.sum() - before;
  // Where NVML shows this process, the estimate is kept only in case that stops.
  if (on_card.own_entry.is_known()) return;
  Budget& budget = context.card->budget(locked);
  const Bytes held = budget.held(Kind::implicit);
  budget.correct(Kind::implicit, held, minus(held + estimates.sum(), before));
}

void ImplicitMemory::charge_context(Context& context, Bytes reserved, Bytes size, const Locked& locked) {
  OnCard& on_card = cards_[locked][*context.card];
  on_card.estimated += size - std::exchange(context.state[locked].estimates, {.base = size}).sum();
  on_card.when_last_asked += size;
  context.card->budget(locked).settle(reserved, Kind::implicit, size);
}

void ImplicitMemory::refund_context(Context& context, const Locked& locked) {
  set(context, {}, locked);
  Budget& budget = context.card->budget(locked);
  if (estimated(*context.card, locked) == 0) budget.refund(Kind::implicit, budget.held(Kind::implicit));
}

void ImplicitMemory::notice_stack_size(Context& context, Bytes stack_size, const Locked& locked) {
  Context::State& state = context.state[locked];
  if (!state.is_live || stack_size <= state.stack_size) return;
  const Bytes before = std::exchange(state.stack_size, stack_size);
  if (before == 0) return;
  update(context, locked, [&](Estimates& own) {
    own.reserved += times(stack_size - before, context.card->facts.resident_threads);
  });
}

void ImplicitMemory::notice_deferred(Context& current, Bytes in_use_on_card, const Locked& locked) {
  Card& card = *current.card;
  Budget& budget = card.budget(locked);
  OnCard& on_card = cards_[locked][card];
  const Bytes beyond_charges = in_use_on_card - (budget.used_by_job() - budget.held(Kind::implicit));
  const auto unexplained = [&] { return static_cast<std::int64_t>(beyond_charges - on_card.estimated); };
  // The card takes managed pages at any time, and they are charged already.
  const bool is_telling =
      budget.held(Kind::managed) + budget.held(Kind::paged) + budget.held(Kind::managed_pool) == 0;
  if (on_card.deferred_due_ms && is_telling && on_card.unexplained && current.state[locked].is_live) {
    update(current, locked, [&](Estimates& own) {
      own.deferred =
          estimate_deferred(own.deferred, unexplained() - *on_card.unexplained, card.facts.is_integrated);
    });
  }
  if (on_card.deferred_due_ms <= coarse_time_ms()) on_card.deferred_due_ms.reset();
  on_card.unexplained = is_telling ? std::optional(unexplained()) : std::nullopt;
}

bool ImplicitMemory::has_grown(Card& card, const Locked& locked) {
  const Bytes now = card.budget(locked).held(Kind::implicit);
  return std::exchange(cards_[locked][card].when_last_asked, now) < now;
}

ImplicitChange::ImplicitChange(SpinLock& lock, Cuda& cuda, ImplicitMemory& implicit, Context* context)
    : lock_(lock), cuda_(cuda), implicit_(implicit), context_(context) {
  if (context_ == nullptr || !context_->card->is_measured) return;
  Card& card = *context_->card;
  {
    const Locked locked(lock_);
    if (implicit_.own_entry(card, locked).is_known()) return;
    used_before_ = card.budget(locked).resident();
  }
  const RelaxedCapture relaxed(cuda_);
  before_ = cuda_.real_figures(card.ordinal());
}

// Runtimes load hundreds of libraries in a row, so NVML is asked once, by the next hook that needs to know.
void ImplicitChange::finish(auto update) {
  if (context_ == nullptr) return;
  Card& card = *context_->card;
  card.measure_soon();
  if (!before_) return;
  const RelaxedCapture relaxed(cuda_);
  const auto after = cuda_.real_figures(card.ordinal());
  if (!after) return;
  const Locked locked(lock_);
  // What our other threads took or freed meanwhile is charged already.
  const Bytes free_before = before_->free + used_before_;
  const Bytes free_after = after->free + card.budget(locked).resident();
  implicit_.update(*context_, locked, [&](Estimates& own) {
    update(own, minus(free_before, free_after), minus(free_after, free_before), locked);
  });
}

void ImplicitChange::code_loaded() {
  finish([](Estimates& own, Bytes drop, Bytes, const Locked&) { own.code = estimate_code(own.code, drop); });
}

void ImplicitChange::code_unloaded() {
  finish([](Estimates& own, Bytes, Bytes rise, const Locked&) { own.code = minus(own.code, rise); });
}

void ImplicitChange::limit_set(CUlimit limit, Bytes value) {
  if (context_ == nullptr) return;
  const Card& card = *context_->card;
  // Other limits count something other than bytes.
  const Bytes most = limit == CU_LIMIT_STACK_SIZE ? times(value, card.facts.resident_threads) : kGiB;
  const Bytes stack_size = cuda_.stack_size();
  finish([&](Estimates& own, Bytes drop, Bytes rise, const Locked& locked) {
    // The driver takes these two only when a kernel first needs them, which no hook sees.
    if (limit == CU_LIMIT_MALLOC_HEAP_SIZE || limit == CU_LIMIT_PRINTF_FIFO_SIZE) {
      (limit == CU_LIMIT_MALLOC_HEAP_SIZE ? own.heap : own.printf_buffer) =
          round_up(std::min(value, card.facts.total), kBlock);
      implicit_.forget_last_reading(card, locked);
      return;
    }
    own.reserved = minus(own.reserved + std::min(drop, round_up(most, kBlock)), rise);
    context_->state[locked].stack_size = stack_size;
  });
}

}  // namespace gpuguard
