// Allocations that are known by their address.
#pragma once

#include "shim/books/admission.h"
#include "shim/books/pools.h"

namespace gpuguard {

constexpr bool is_pooled(Kind kind) { return kind >= Kind::pool && kind <= Kind::pinned_pool; }

// Needs the lock. Returns the size of the blocks that fell empty.
Bytes refund_blocks(CUdeviceptr address, Allocation allocation);

// Needs the lock. For an allocation that went with no free call of its own.
void discard(CUdeviceptr address, Allocation allocation);

// Needs the lock.
void discard_allocations_of(const Owner& owner);

// Needs the lock.
inline void enter(Books& in, CUdeviceptr address, Allocation allocation) {
  const auto [entry, is_new] = in.allocations.try_emplace(address, allocation);
  // The driver has reused the address, so its last allocation was freed unseen.
  if (!is_new) [[unlikely]]
    discard(address, std::exchange(entry.value(), allocation));
}

// These two need the lock.
inline void trace_allocation(Books& in, CUdeviceptr address, Allocation allocation) {
  if (in.trace) [[unlikely]]
    in.trace->allocated(*allocation.owner->card, allocation.kind, address, allocation.size);
}
inline void trace_free(Books& in, CUdeviceptr address, Allocation allocation) {
  if (in.trace) [[unlikely]]
    in.trace->freed(*allocation.owner->card, allocation.kind, address, allocation.size);
}

bool is_inside(CUdeviceptr address, Kind kind);

// Takes `size` bytes that are charged by the block. `extent` runs under the lock, after `take` has succeeded.
CUresult admit_blocks(Context& context, Kind kind, Bytes size, auto take, auto extent, auto undo) {
  Books& in = books();
  Blocks& blocks = context.card->blocks_of(kind);
  const auto estimate = [&] {
    const Bytes whole = round_up(size, kBlock);
    // Guessing wrong takes a free to undo, which could break a capture.
    return Cost{whole, [&, whole] { return !in.is_capturing && blocks.may_absorb(size) ? 0 : whole; }};
  };
  const auto settle = [&](Reservation& reservation) {
    const Locked locked(in.lock);
    const Extent taken = extent();
    enter(in, taken.address, {taken.size, kind, &context});
    if (reservation.try_settle(kind, blocks.add(taken.address, taken.size))) [[likely]] {
      trace_allocation(in, taken.address, {taken.size, kind, &context});
      return true;
    }
    blocks.remove(taken.address, taken.size);
    in.allocations.erase(taken.address);
    return false;
  };
  return admit(*context.card, size, estimate, take, settle, undo);
}

// Needs the lock. The entry goes before the driver's free, since another thread can be given the address at
// once.
inline Allocation take_entry(Books& from, CUdeviceptr address) {
  const auto entry = from.allocations.find(address);
  if (entry == from.allocations.end()) return {};
  const Allocation allocation = entry->second;
  from.allocations.erase(entry);
  trace_free(from, address, allocation);
  return allocation;
}

// A free that is under way. Its memory stays reserved until the driver is done.
// Unless finished, the free is taken back.
class Release {
 public:
  explicit Release(CUdeviceptr address) : address_(address) {
    const Locked locked(books_.lock);
    allocation_ = take_entry(books_, address);
    if (allocation_.owner == nullptr || is_pooled(allocation_.kind)) return;
    card_ = allocation_.owner->card;
    freed_ = card_->blocks_of(allocation_.kind).remove(address, allocation_.size);
    card_->budget.unsettle(allocation_.kind, freed_);
  }
  Release(const Release&) = delete;
  Release& operator=(const Release&) = delete;
  ~Release() {
    if (allocation_.owner != nullptr) [[unlikely]]
      take_back();
  }

  void finish() {
    if (freed_ != 0) {
      const Locked locked(books_.lock);
      card_->budget.cancel(freed_);
    } else if (is_pooled(allocation_.kind)) {
      const Locked locked(books_.lock);
      discard(address_, allocation_);
    }
    allocation_.owner = nullptr;
  }

 private:
  void take_back() noexcept;

  Books& books_ = books();
  CUdeviceptr address_;
  Allocation allocation_{};
  Card* card_ = nullptr;
  Bytes freed_ = 0;
};

}  // namespace gpuguard
