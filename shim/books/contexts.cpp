#include "shim/books/contexts.h"

#include <fmt/format.h>

#include "shim/books/accounts.h"
#include "shim/books/addresses.h"
#include "shim/books/cards.h"
#include "shim/books/estimates.h"
#include "shim/books/meter.h"
#include "shim/books/queued_frees.h"
#include "shim/books/streams.h"
#include "shim/books/virtual_memory.h"
#include "shim/explain/explain.h"
#include "shim/log/calls.h"

namespace gpuguard {
namespace {

// On a busy machine, some process may always be exiting.
constexpr std::int64_t kLongestWaitMs = 20'000;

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

ContextBirth::ContextBirth(Card& card, Of kind) : card_(card) {
  if (!card.is_measured || reserve(kind)) gauge_.emplace(card, reserved_);
}

ContextBirth::~ContextBirth() {
  if (!card_.is_measured) return;
  const Locked locked(books().lock);
  if (has_reserved_primary_) card_.is_primary_reserved = false;
  if (reserved_ == 0) return;
  card_.budget.cancel(reserved_);
  card_.share->end_guess();
}

bool ContextBirth::try_reserve(Of kind, Bytes size, Bytes margin) {
  const Locked locked(books().lock);
  card_.budget.follow_limit();
  // Threads that retain the primary context together make only one.
  const bool is_covered = kind == Of::primary && (card_.is_primary_reserved || card_.primary.is_live);
  if (is_covered || card_.budget.limit() == kUnlimited) return true;
  if (!card_.budget.try_reserve_context(size, margin)) return false;
  reserved_ = size;
  if (kind == Of::primary) has_reserved_primary_ = card_.is_primary_reserved = true;
  return true;
}

// Until a context has been measured on the card, starts go ahead together only while there is room to spare.
// The rest wait for that measurement, and are not refused on a guess.
bool ContextBirth::reserve(Of kind) {
  const std::int64_t deadline_ms = coarse_time_ms() + kLongestWaitMs;
  const Bytes guess = guessed_context_size(card_);
  for (bool has_made_room = false;;) {
    const auto learnt = learnt_context_size(card_);
    const Bytes margin = has_made_room ? 1 : std::max<Bytes>(kLargestContext - guess, 1);
    if (try_reserve(kind, learnt.value_or(guess), learnt ? 0 : margin)) return true;
    if (coarse_time_ms() < deadline_ms &&
        (await_room_in_doubt(card_, deadline_ms) || learnt_context_size(card_) != learnt))
      continue;
    if (std::exchange(has_made_room, true)) return false;
    make_room(card_);
  }
}

bool ContextBirth::finish_created(CUcontext handle) {
  auto fresh = std::make_unique<Context>(Context{{&card_}, true});
  Context& context = *fresh;
  std::unique_lock locked(books().lock);
  std::swap(books().created_contexts[handle], fresh);
  ++context_generation;
  locked.unlock();
  if (fresh) refund(*fresh);  // The handle's last owner died unseen.
  return charge(context, handle);
}

bool ContextBirth::finish_primary(CUcontext handle) {
  std::unique_lock locked(books().lock);
  if (std::exchange(card_.primary.is_live, true)) return true;
  locked.unlock();
  return charge(card_.primary, handle);
}

bool ContextBirth::charge(Context& context, CUcontext handle) {
  if (!card_.is_measured) return true;
  const RelaxedCapture relaxed;
  const Visit visit(handle);
  const Bytes size = gauge_->read();
  const Bytes stack_size = handle != nullptr ? current_stack_size() : 0;

  std::unique_lock locked(books().lock);
  const Bytes reserved = std::exchange(reserved_, 0);
  context.stack_size = stack_size;
  card_.estimated += size - std::exchange(context.estimates, {.base = size}).sum();
  card_.implicit_when_measured += size;
  card_.budget.settle(reserved, Kind::implicit, size);
  card_.share->end_guess();
  const bool is_first = card_.budget.used() == size && card_.share->tightest().others == 0;
  if (reserved != 0 && size > reserved && !is_first && card_.budget.is_overdrawn()) return false;
  locked.unlock();
  measure(card_);
  warn_if_limit_is_too_small(card_);
  return true;
}

CUresult refuse_context(Card& card) {
  count_refusal(card, 0);
  own_refusal.limit = card.budget.limit();
  return CUDA_ERROR_OUT_OF_MEMORY;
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

ContextDeath::ContextDeath(CUcontext created) : handle_(created), queues_(created) {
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

void ContextDeath::finish(const Card* reset) {
  queues_.drop_those_of_context();
  if (context_) refund(*std::exchange(context_, nullptr));
  for (Card* card = books().cards; card != nullptr; card = card->next) {
    const bool is_charged = is_primary_charged(*card);
    if (card != reset && (!(is_charged || queues_.has_any()) || !is_primary_gone(*card))) continue;
    queues_.drop_those_of_primary(card->ordinal());
    if (is_charged) refund(card->primary);
  }
}

}  // namespace gpuguard
