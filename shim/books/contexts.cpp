#include "shim/books/contexts.h"

#include <fmt/format.h>
#include <unistd.h>

#include "shim/books/addresses.h"
#include "shim/books/cards.h"
#include "shim/books/estimates.h"
#include "shim/books/job.h"
#include "shim/books/meter.h"
#include "shim/books/queued_frees.h"
#include "shim/books/streams.h"
#include "shim/books/virtual_memory.h"
#include "shim/explain/explain.h"
#include "shim/log/calls.h"

namespace gpuguard {
namespace {

void warn_if_limit_is_too_small(Card& card) {
  std::unique_lock locked(books().lock);
  const Bytes implicit = card.budget.held(Kind::implicit);
  locked.unlock();
  if (implicit < card.view().limit) return;
  session().log.write_folded(LogLevel::warn, label(card) + " had too small a limit for a context", 0, [&] {
    Event event{LogLevel::warn, "problem", "every allocation on " + label(card) + " will be refused"};
    add_finding(event, {"limit-too-small", true,
                        fmt::format("the limit of {} is too small for a CUDA context, which takes {}",
                                    format_bytes(card.view().limit), format_bytes(implicit)),
                        "raise GPUGUARD_LIMIT"});
    return event;
  });
}

void refund(Context& context) {
  Card& card = *context.card;
  release_bindings_of(context);
  forget_captures_of(context);
  {
    const Locked locked(books().lock);
    discard_allocations_of(context);
    forget_frees_of(context);
    set_estimates(context, {});
    context.is_live = false;
    ++context_generation;
    if (card.estimated == 0) card.budget.refund(Kind::implicit, card.budget.held(Kind::implicit));
  }
  measure_soon(card);
}

// Green contexts retain and release the primary one unseen, so only the driver knows its count.
bool is_primary_gone(const Card& card) {
  unsigned flags = 0;
  int is_active = 1;
  return driver().cuDevicePrimaryCtxGetState(card.ordinal(), &flags, &is_active) == CUDA_SUCCESS &&
         is_active == 0;
}

}  // namespace

ContextBirth::ContextBirth(Card& card) : card_(card) {
  if (!card.is_measured) return;
  const RelaxedCapture relaxed;
  const NvmlReader& nvml = books().nvml.get();
  processes_before_ = nvml.processes(card.facts.name.uuid).value_or(std::vector<ProcessUse>{});
  nvml_free_before_ = nvml.free_memory(card.facts.name.uuid);
  // The runtime makes the primary context current before it exists, and asking then leaves an error in the
  // driver's own log.
  if (!is_primary_charged(card) && created_context(current_handle()) == nullptr) return;
  if (const auto figures = real_figures(card)) cuda_free_before_ = figures->free;
}

void ContextBirth::finish_created(CUcontext handle) {
  auto fresh = std::make_unique<Context>(Context{{&card_}, true});
  Context& context = *fresh;
  std::unique_lock locked(books().lock);
  std::swap(books().created_contexts[handle], fresh);
  ++context_generation;
  locked.unlock();
  if (fresh) refund(*fresh);  // The handle's last owner died unseen.
  charge(context, handle);
}

void ContextBirth::finish_primary(CUcontext handle) {
  std::unique_lock locked(books().lock);
  if (std::exchange(card_.primary.is_live, true)) return;
  locked.unlock();
  charge(card_.primary, handle);
}

void ContextBirth::charge(Context& context, CUcontext handle) {
  if (!card_.is_measured) return;
  const RelaxedCapture relaxed;
  const Visit visit(handle);
  const NvmlReader& nvml = books().nvml.get();
  const auto processes = nvml.processes(card_.facts.name.uuid);
  const auto nvml_free = nvml.free_memory(card_.facts.name.uuid);
  const auto figures = real_figures(card_);
  const Bytes stack_size = handle != nullptr ? current_stack_size() : 0;

  const auto [before, after] = cuda_free_before_ && figures
                                   ? std::pair(cuda_free_before_, std::optional(figures->free))
                                   : std::pair(nvml_free_before_, nvml_free);
  const auto drop = before && after && before >= after ? std::optional(*before - *after) : std::nullopt;
  const Bytes in_use = figures ? minus(figures->total, figures->free) : kUnlimited;
  {
    const Locked locked(books().lock);
    if (processes && card_.own_entry.is_lost()) {
      card_.own_entry.identify(processes_before_, *processes, static_cast<unsigned>(getpid()));
    }
    context.stack_size = stack_size;
    set_estimates(context, {.base = estimate_context(drop, minus(in_use, card_.budget.used_by_job()),
                                                     card_.facts.total)});
  }
  measure(card_);
  warn_if_limit_is_too_small(card_);
}

bool has_room_for_context(Card& card) {
  const auto is_overdrawn = [&] {
    const Locked locked(books().lock);
    return card.budget.is_overdrawn();
  };
  if (is_overdrawn()) make_room(card);
  if (!is_overdrawn()) return true;
  count_refusal(card, 0);
  own_refusal.limit = card.budget.limit();
  return false;
}

bool is_primary_charged(Card& card) {
  const Locked locked(books().lock);
  return card.primary.is_live;
}

Context* created_context(CUcontext handle) {
  const Locked locked(books().lock);
  const auto found = books().created_contexts.find(handle);
  return found != books().created_contexts.end() ? found->second.get() : nullptr;
}

int add_attachments(CUcontext handle, int change) {
  Context* context = created_context(handle);
  const Locked locked(books().lock);
  return context != nullptr ? context->attachments += change : 0;
}

ContextDeath::ContextDeath(CUcontext created) : handle_(created) {
  stop_watching_streams();
  const Locked locked(books().lock);
  if (auto entry = books().created_contexts.extract(created)) context_ = std::move(entry.mapped());
  ++context_generation;
  ++books().releases_under_way;
}

ContextDeath::~ContextDeath() {
  const Locked locked(books().lock);
  if (context_) books().created_contexts[handle_] = std::move(context_);
  ++context_generation;
  --books().releases_under_way;
}

void ContextDeath::finish(Card* reset) {
  if (context_) refund(*std::exchange(context_, nullptr));
  for (Card* card = books().cards; card != nullptr; card = card->next) {
    if (is_primary_charged(*card) && (card == reset || is_primary_gone(*card))) refund(card->primary);
  }
}

}  // namespace gpuguard
