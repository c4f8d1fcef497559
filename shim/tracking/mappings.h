// Memory from cuMemCreate. It goes only when its last reference, mapping and array binding has gone.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "shim/tracking/allocations.h"

namespace gpuguard {

// A handle from cuMemCreate.
struct PhysicalHandle {
  CUmemGenericAllocationHandle value;
};

// Part of a sparse or deferred array.
using ArrayRegion = std::pair<const void*, std::array<std::uint64_t, 9>>;

class Mappings {
  // What one cuMemCreate took. Pointers to it are copied and dropped only under the lock, so their count is
  // exact.
  struct Physical {
    Card* card;
    Kind kind;
    Bytes size;
    std::uint64_t serial;
  };
  // Null for memory that is not charged: the host's, imports and multicast objects.
  using Memory = std::shared_ptr<const Physical>;

  struct References {
    Memory memory;
    int count = 0;
  };
  struct Mapping {
    Memory memory;
    Bytes size;
  };
  struct Binding {
    Memory memory;
    const Owner* context;
  };

 public:
  explicit Mappings(Cards& cards) : cards_(cards) {}

  // Enters what cuMemCreate has just made, unless it does not fit.
  bool settle(Card& card, Kind kind, PhysicalHandle handle, Bytes size, Reservation& reservation,
              const Locked& locked, Outbox& events);

  // The driver has given out `handle` once more, for this address if that is not 0.
  void retain(PhysicalHandle handle, CUdeviceptr address, const Locked& locked, Outbox& events);
  void map(Extent range, PhysicalHandle handle, const Locked& locked, Outbox& events);
  void bind(const CUarrayMapInfo& change, const Owner* context, const Locked& locked, Outbox& events);
  void unbind_all_of(const Owner& context, const Locked& locked, Outbox& events);

  // The holders that a call under way is ending. They leave the tables first, since the driver reuses handles
  // and addresses at once.
  struct Leaving {
    [[nodiscard]] static bool needs_finish() { return true; }

    std::pair<PhysicalHandle, Memory> reference{};
    std::pair<CUdeviceptr, Mapping> mapping{};  // apart from the next, since it is usually the only one
    std::vector<std::pair<CUdeviceptr, Mapping>> more_mappings{};
    std::map<ArrayRegion, Binding> bindings{};
  };

  // The steps of free_or_restore.
  Leaving take_out(PhysicalHandle handle, const Locked& locked, Outbox& events);
  Leaving take_out(Extent range, const Locked& locked, Outbox& events);
  Leaving take_out(ArrayHandle array, const Locked& locked, Outbox& events);
  static void finish(Leaving& leaving, const Locked& locked, Outbox& events);
  void put_back(Leaving& leaving, const Locked& locked, Outbox& events);

 private:
  struct State {
    FlatMap<CUmemGenericAllocationHandle, References> handles;
    FlatMap<CUdeviceptr, Mapping> mappings;
    std::map<ArrayRegion, Binding> bindings;
  };

  // Refunds the memory if this was its last holder.
  static void drop(Memory memory, const Locked& locked, Outbox& events);
  void refer(PhysicalHandle handle, Memory memory, const Locked& locked, Outbox& events);
  Memory memory_of(PhysicalHandle handle, const Locked& locked) const;
  Memory memory_at(CUdeviceptr address, const Locked& locked) const;

  Cards& cards_;
  UnderLock<State> state_;
};

}  // namespace gpuguard
