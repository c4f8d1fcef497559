// Allocations that are known by their address, and arrays, which are given one.
#pragma once

#include "policy/memory/blocks.h"
#include "shim/tracking/cards.h"
#include "shim/tracking/pools.h"

namespace gpuguard {

// One live allocation. With no owner, it is none that we charge.
struct Allocation {
  Bytes size : 56;
  Kind kind : 8;
  Owner* owner;
};

// An array or a mipmapped array.
struct ArrayHandle {
  const void* array;
};

class Allocations {
 public:
  Allocations(Cards& cards, Pools& pools) : cards_(cards), pools_(pools) {}

  // Guessing that a small allocation fits a paid block takes a free to undo, which could break a capture.
  auto cost_of(const Card& card, Kind kind, Bytes size, bool is_capturing, const Locked& locked) {
    const Bytes whole = round_up(size, kBlock);
    return Cost{whole, [=, this, &card, &locked] {
                  return !is_capturing && blocks_of(card, kind, locked).may_absorb(size) ? 0 : whole;
                }};
  }

  // These three enter what the driver has just allocated, unless it cost more than fits.
  bool settle(Owner& context, Kind kind, Extent taken, Reservation& reservation, const Locked& locked,
              Outbox& events) {
    const Allocation allocation{taken.size, kind, &context};
    Blocks& blocks = blocks_of(*context.card, kind, locked);
    enter(taken.address, allocation, locked);
    if (reservation.try_settle(kind, blocks.add(taken.address, taken.size), locked)) [[likely]] {
      note(taken.address, allocation, false, locked, events);
      return true;
    }
    blocks.remove(taken.address, taken.size);
    state_[locked].by_address.erase(taken.address);
    return false;
  }
  bool settle(Owner& context, ArrayHandle array, Bytes size, Reservation& reservation, const Locked& locked,
              Outbox& events);
  bool settle(Pool& pool, const PoolReading& reading, Extent taken, Reservation& reservation,
              const Locked& locked, Outbox& events);

  // An allocation whose free is under way. Its blocks stay reserved until the driver is done.
  struct Leaving {
    [[nodiscard]] bool needs_finish() const { return freed != 0 || is_pooled(allocation.kind); }

    CUdeviceptr address = 0;
    Allocation allocation{};
    Card* card = nullptr;
    Bytes freed = 0;
    const void* array = nullptr;
  };

  // The steps of free_or_restore.
  Leaving take_out(CUdeviceptr address, const Locked& locked, Outbox& events) {
    Leaving leaving{address, take_entry(address, locked, events)};
    const auto [size, kind, owner] = leaving.allocation;
    if (owner == nullptr || is_pooled(kind)) return leaving;
    leaving.card = owner->card;
    leaving.freed = blocks_of(*owner->card, kind, locked).remove(address, size);
    owner->card->budget(locked).unsettle(kind, leaving.freed);
    return leaving;
  }
  Leaving take_out(ArrayHandle array, const Locked& locked, Outbox& events);
  void finish(const Leaving& leaving, const Locked& locked, Outbox& /*events*/) {
    if (leaving.card == nullptr) return discard(leaving.address, leaving.allocation, locked);
    leaving.card->budget(locked).cancel(leaving.freed);
  }
  void put_back(const Leaving& leaving, const Locked& locked, Outbox& events);

  // These two leave the allocation charged.
  Allocation take_entry(CUdeviceptr address, const Locked& locked, Outbox& events) {
    auto& by_address = state_[locked].by_address;
    const auto entry = by_address.find(address);
    if (entry == by_address.end()) return {};
    const Allocation allocation = entry->second;
    by_address.erase(entry);
    note(address, allocation, true, locked, events);
    return allocation;
  }
  void put_entry(CUdeviceptr address, Allocation allocation, const Locked& locked, Outbox& events);

  // These two refund an allocation whose entry has been taken. The second is not for a pool's, and returns
  // the size of the blocks that fell empty.
  void discard(CUdeviceptr address, Allocation allocation, const Locked& locked);
  Bytes refund_blocks(CUdeviceptr address, Allocation allocation, const Locked& locked);

  void discard_all_of(const Owner& owner, const Locked& locked, Outbox& events);

  bool has_entry(CUdeviceptr address, const Locked& locked) const {
    return state_[locked].by_address.contains(address);
  }
  bool is_inside(CUdeviceptr address, Kind kind, const Locked& locked) const;
  // The most by which small arrays may be overcharged.
  Bytes array_margin(const Card& card, const Locked& locked) {
    return blocks_of(card, Kind::array, locked).partly_filled() * kBlock;
  }

 private:
  struct State {
    State() { by_address.max_load_factor(0.8F); }  // which keeps a live block under 100 bytes

    FlatMap<CUdeviceptr, Allocation> by_address;
    PerCard<std::array<Blocks, kKindNames.size()>> blocks;
    FlatMap<const void*, CUdeviceptr> array_addresses;
    ArrayPlacement array_placement;
    FlatMap<CUdeviceptr, std::uint64_t> serials;  // only for a trace
  };

  Blocks& blocks_of(const Card& card, Kind kind, const Locked& locked) {
    return state_[locked].blocks[card][static_cast<std::size_t>(kind)];
  }
  void enter(CUdeviceptr address, Allocation allocation, const Locked& locked) {
    const auto [entry, is_new] = state_[locked].by_address.try_emplace(address, allocation);
    // The driver has reused the address, so its last allocation was freed unseen.
    if (!is_new) [[unlikely]]
      discard(address, std::exchange(entry.value(), allocation), locked);
  }
  void note(CUdeviceptr address, Allocation allocation, bool is_free, const Locked& locked, Outbox& events) {
    if (events.is_traced()) [[unlikely]]
      note_for_trace(address, allocation, is_free, locked, events);
  }
  void note_for_trace(CUdeviceptr address, Allocation allocation, bool is_free, const Locked& locked,
                      Outbox& events);

  Cards& cards_;
  Pools& pools_;
  UnderLock<State> state_;
};

}  // namespace gpuguard
