// The cost of a context, from its creation to the refund of what dies with it.
#pragma once

#include <optional>
#include <vector>

#include "shim/books/card.h"
#include "shim/books/context_size.h"
#include "shim/books/queued_frees.h"

namespace gpuguard {

// Made just before the driver creates a context. It reserves the size that the context is expected to have.
class ContextBirth {
 public:
  enum class Of { created, primary };

  ContextBirth(Card& card, Of kind);
  // For a context that already exists.
  static ContextBirth unseen(Card& card) { return ContextBirth(card); }
  ContextBirth(const ContextBirth&) = delete;
  ContextBirth& operator=(const ContextBirth&) = delete;
  ~ContextBirth();

  // False if there is no room. Only a job's first context on a card may pass its limit.
  explicit operator bool() const { return gauge_.has_value(); }

  // These two charge the context. They return false if it proved too large, and must be destroyed.
  [[nodiscard]] bool finish_created(CUcontext handle);
  // It does nothing if the primary context is charged already. `handle` may be null.
  bool finish_primary(CUcontext handle);

 private:
  explicit ContextBirth(Card& card) : card_(card), gauge_(std::in_place, card) {}

  bool reserve(Of kind);
  bool try_reserve(Of kind, Bytes size, Bytes margin);
  bool charge(Context& context, CUcontext handle);

  Card& card_;
  std::optional<ContextGauge> gauge_;
  Bytes reserved_ = 0;
  bool has_reserved_primary_ = false;
};

// Notes why, for the diagnosis of the failed call.
CUresult refuse_context(Card& card);

bool is_primary_charged(Card& card);

// Null for a primary, green or unseen context.
Context* created_context(CUcontext handle);

// Counts a cuCtxAttach or cuCtxDetach, and returns the references that a created context has left.
int add_attachments(CUcontext handle, int change);

// Made just before a call that may destroy contexts. It takes the created one, if any, out of the books,
// since the driver can give its handle to another thread at once. That handle may also be a green context's.
class ContextDeath {
 public:
  explicit ContextDeath(CUcontext created = nullptr);
  ContextDeath(const ContextDeath&) = delete;
  ContextDeath& operator=(const ContextDeath&) = delete;
  ~ContextDeath();

  // Refunds the created context, the primary context of `reset`, and each primary that is now inactive.
  void finish(const Card* reset = nullptr);

 private:
  CUcontext handle_;
  PausedQueues queues_;
  std::unique_ptr<Context> context_;
};

}  // namespace gpuguard
