#include "shim/books/estimates.h"

#include "shim/books/cards.h"
#include "shim/books/meter.h"
#include "shim/books/streams.h"

namespace gpuguard {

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
    used_before_ = card.budget.resident();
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
  const Bytes free_after = after->free + card.budget.resident();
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
      context_->card->unexplained.reset();  // Or their absence would pass for a fall in late memory.
      return;
    }
    own.reserved = minus(own.reserved + std::min(drop, round_up(most, kBlock)), rise);
    context_->stack_size = stack_size;
  });
}

void notice_stack_growth(Context& current) {
  const Bytes stack_size = current_stack_size();
  const Locked locked(books().lock);
  if (!current.is_live || stack_size <= current.stack_size) return;
  const Bytes before = std::exchange(current.stack_size, stack_size);
  if (before == 0) return;
  Estimates grown = current.estimates;
  grown.reserved += times(stack_size - before, current.card->facts.resident_threads);
  set_estimates(current, grown);
}

void expect_late_memory() {
  const Context* context = current_context();
  if (context == nullptr) return;
  Card& card = *context->card;
  std::unique_lock locked(books().lock);
  if (card.own_entry.is_known()) return;
  locked.unlock();
  measure_if_due(card);
  locked.lock();
  card.late_memory_due_ms = coarse_time_ms() + kMeasureEveryMs;
}

void notice_late_memory(Context& current, Bytes in_use_on_card) {
  Card& card = *current.card;
  Budget& budget = card.budget;
  const Bytes beyond_books = in_use_on_card - (budget.used_by_job() - budget.held(Kind::implicit));
  const auto unexplained = [&] { return static_cast<std::int64_t>(beyond_books - card.estimated); };
  // The card takes managed pages at any time, and they are charged already.
  const bool is_telling =
      budget.held(Kind::managed) + budget.held(Kind::paged) + budget.held(Kind::managed_pool) == 0;
  if (card.late_memory_due_ms && is_telling && card.unexplained && current.is_live) {
    Estimates estimates = current.estimates;
    estimates.late =
        estimate_late(estimates.late, unexplained() - *card.unexplained, card.facts.is_integrated);
    set_estimates(current, estimates);
  }
  if (card.late_memory_due_ms <= coarse_time_ms()) card.late_memory_due_ms.reset();
  card.unexplained = is_telling ? std::optional(unexplained()) : std::nullopt;
}

}  // namespace gpuguard
