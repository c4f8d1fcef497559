#include "shim/books/addresses.h"

namespace gpuguard {

Bytes refund_blocks(CUdeviceptr address, Allocation allocation) {
  Card& card = *allocation.owner->card;
  const Bytes emptied = card.blocks_of(allocation.kind).remove(address, allocation.size);
  card.budget.refund(allocation.kind, emptied);
  return emptied;
}

void discard(CUdeviceptr address, Allocation allocation) {
  if (is_pooled(allocation.kind))
    return return_to_pool(static_cast<Pool&>(*allocation.owner), allocation.size);
  refund_blocks(address, allocation);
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
