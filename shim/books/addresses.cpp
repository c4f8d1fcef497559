#include "shim/books/addresses.h"

#include "shim/books/streams.h"

namespace gpuguard {

void discard(CUdeviceptr address, Allocation allocation) {
  if (is_pooled(allocation.kind))
    return return_to_pool(static_cast<Pool&>(*allocation.owner), allocation.size);
  Card& card = *allocation.owner->card;
  card.budget.refund(allocation.kind, card.blocks_of(allocation.kind).remove(address, allocation.size));
}

void discard_allocations_of(const Owner& owner) {
  auto& allocations = books().allocations;
  for (auto entry = allocations.begin(); entry != allocations.end();) {
    if (entry->second.owner != &owner) {
      ++entry;
      continue;
    }
    trace_free(books(), entry->first, entry->second);
    discard(entry->first, entry->second);
    entry = allocations.erase(entry);
  }
}

bool is_inside(CUdeviceptr address, Kind kind) {
  const Locked locked(books().lock);
  return std::any_of(books().allocations.begin(), books().allocations.end(), [&](const auto& entry) {
    return entry.second.kind == kind && address - entry.first < entry.second.size;
  });
}

void queue_free(CUdeviceptr address, Allocation allocation, CUstream stream) {
  watch_stream(stream);
  if (allocation.owner == nullptr) return;
  if (is_pooled(allocation.kind)) return discard(address, allocation);
  books().pending_frees.push_back(
      {reachable(stream), allocation.owner->card, allocation.kind, {address, allocation.size}});
  books().has_pending_frees = true;
}

void Release::take_back() noexcept {
  const Locked locked(books_.lock);
  try {
    enter(books_, address_, allocation_);
    trace_allocation(books_, address_, allocation_);
    if (is_pooled(allocation_.kind)) return;
    const Bytes cost = card_->blocks_of(allocation_.kind).add(address_, allocation_.size);
    card_->budget.charge(allocation_.kind, cost);
    card_->budget.cancel(freed_);
  } catch (const std::exception&) {  // Out of host memory: the block stays reserved for good.
  }
}

}  // namespace gpuguard
