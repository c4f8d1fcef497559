// The cost of a context, from its creation to the refund of what dies with it.
#pragma once

#include <optional>
#include <vector>

#include "shim/books/card.h"

namespace gpuguard {

// Made just before the driver creates a context, to see what changes on the card.
class ContextBirth {
 public:
  explicit ContextBirth(Card& card);
  // For a context that already exists.
  static ContextBirth unseen(Card& card) { return {card, std::nullopt}; }

  void finish_created(CUcontext handle);
  // Does nothing if the primary context is charged already. `handle` may be null.
  void finish_primary(CUcontext handle);

 private:
  ContextBirth(Card& card, std::nullopt_t /*nothing_known*/) : card_(card) {}

  void charge(Context& context, CUcontext handle);

  Card& card_;
  std::vector<ProcessUse> processes_before_;
  std::optional<Bytes> nvml_free_before_;
  std::optional<Bytes> cuda_free_before_;
};

// Otherwise each process that joins a full job would take it further past its limit.
bool has_room_for_context(Card& card);

bool is_primary_charged(Card& card);

// Null for a primary, green or unseen context.
Context* created_context(CUcontext handle);

// Counts a cuCtxAttach or cuCtxDetach, and returns the references that a created context has left.
int add_attachments(CUcontext handle, int change);

// Made just before a call that may destroy contexts. It takes the created one, if any, out of the books,
// since the driver can give its handle to another thread at once.
class ContextDeath {
 public:
  explicit ContextDeath(CUcontext created = nullptr);
  ContextDeath(const ContextDeath&) = delete;
  ContextDeath& operator=(const ContextDeath&) = delete;
  ~ContextDeath();

  // Refunds the created context, the primary context of `reset`, and each primary that is now inactive.
  void finish(Card* reset = nullptr);

 private:
  CUcontext handle_;
  std::unique_ptr<Context> context_;
};

}  // namespace gpuguard
