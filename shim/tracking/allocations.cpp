#include "shim/tracking/allocations.h"

namespace gpuguard {

bool Allocations::settle(Owner& context, ArrayHandle array, Bytes size, Reservation& reservation,
                         const Locked& locked, Outbox& events) {
  State& state = state_[locked];
  const Extent place = state.array_placement.next(size, blocks_of(*context.card, Kind::array, locked));
  state.array_addresses[array.array] = place.address;
  if (settle(context, Kind::array, place, reservation, locked, events)) return true;
  state.array_addresses.erase(array.array);
  return false;
}

bool Allocations::settle(Pool& pool, const PoolReading& reading, Extent taken, Reservation& reservation,
                         const Locked& locked, Outbox& events) {
  const Allocation allocation{taken.size, pool.kind, &pool};
  enter(taken.address, allocation, locked);
  if (!Pools::try_charge(pool, reading, taken.size, reservation, locked)) {
    state_[locked].by_address.erase(taken.address);
    return false;
  }
  note(taken.address, allocation, false, locked, events);
  return true;
}

Allocations::Leaving Allocations::take_out(ArrayHandle array, const Locked& locked, Outbox& events) {
  auto& addresses = state_[locked].array_addresses;
  const auto entry = addresses.find(array.array);
  if (entry == addresses.end()) return {};
  Leaving leaving = take_out(entry->second, locked, events);
  addresses.erase(entry);
  leaving.array = array.array;
  return leaving;
}

void Allocations::put_back(const Leaving& leaving, const Locked& locked, Outbox& events) {
  const auto [size, kind, owner] = leaving.allocation;
  if (leaving.array != nullptr) state_[locked].array_addresses[leaving.array] = leaving.address;
  put_entry(leaving.address, leaving.allocation, locked, events);
  if (leaving.card == nullptr) return;
  Budget& budget = leaving.card->budget(locked);
  budget.settle(leaving.freed, kind, blocks_of(*leaving.card, kind, locked).add(leaving.address, size));
}

void Allocations::put_entry(CUdeviceptr address, Allocation allocation, const Locked& locked,
                            Outbox& events) {
  if (allocation.owner == nullptr) return;
  enter(address, allocation, locked);
  note(address, allocation, false, locked, events);
}

void Allocations::discard(CUdeviceptr address, Allocation allocation, const Locked& locked) {
  if (is_pooled(allocation.kind))
    return pools_.give_back(static_cast<Pool&>(*allocation.owner), allocation.size, locked);
  refund_blocks(address, allocation, locked);
}

Bytes Allocations::refund_blocks(CUdeviceptr address, Allocation allocation, const Locked& locked) {
  Card& card = *allocation.owner->card;
  const Bytes emptied = blocks_of(card, allocation.kind, locked).remove(address, allocation.size);
  card.budget(locked).refund(allocation.kind, emptied);
  return emptied;
}

void Allocations::discard_all_of(const Owner& owner, const Locked& locked, Outbox& events) {
  auto& by_address = state_[locked].by_address;
  for (auto entry = by_address.begin(); entry != by_address.end();) {
    if (entry->second.owner != &owner) {
      ++entry;
      continue;
    }
    note(entry->first, entry->second, true, locked, events);
    discard(entry->first, entry->second, locked);
    entry = by_address.erase(entry);
  }
}

bool Allocations::is_inside(CUdeviceptr address, Kind kind, const Locked& locked) const {
  const auto& by_address = state_[locked].by_address;
  return std::any_of(by_address.begin(), by_address.end(), [&](const auto& entry) {
    return entry.second.kind == kind && address - entry.first < entry.second.size;
  });
}

void Allocations::note_for_trace(CUdeviceptr address, Allocation allocation, bool is_free,
                                 const Locked& locked, Outbox& events) {
  auto& serials = state_[locked].serials;
  if (!is_free) serials[address] = cards_.next_serial(locked);
  const auto entry = serials.find(address);
  if (entry == serials.end()) return;
  events.add(MemoryChanged{&allocation.owner->card->facts, is_free, allocation.kind, entry->second,
                           allocation.size});
  if (is_free) serials.erase(entry);
}

}  // namespace gpuguard
