// Memory from cuMemCreate. It goes only when its last reference, mapping and array binding has gone.
#pragma once

#include <memory>
#include <vector>

#include "shim/books/admission.h"

namespace gpuguard {

// Refunds its charge when the last holder lets go. That takes the lock, so no holder may die under it.
class Physical {
 public:
  Physical(Card& on, Kind of) : card(on), kind(of) {}
  Physical(const Physical&) = delete;
  Physical& operator=(const Physical&) = delete;
  ~Physical();

  Card& card;
  const Kind kind;
  Bytes size = 0;
};

bool settle_physical(Card& card, Kind kind, Reservation& reservation, CUmemGenericAllocationHandle handle,
                     Bytes size);

// Null for memory that is not the card's, imports and multicast objects.
std::shared_ptr<Physical> physical_of(CUmemGenericAllocationHandle handle);
// `handle` is the driver's for that address. The books forget it at its last release.
std::shared_ptr<Physical> physical_at(CUdeviceptr address, CUmemGenericAllocationHandle handle);

// These three also take memory that is not charged.
void add_reference(CUmemGenericAllocationHandle handle, std::shared_ptr<Physical> memory);
void add_mapping(CUdeviceptr address, Bytes size, CUmemGenericAllocationHandle handle);
void update_binding(const CUarrayMapInfo& change);

// These take holders out of the books before the driver call, since handles and addresses are reused at once.
std::shared_ptr<Physical> take_reference(CUmemGenericAllocationHandle handle);
std::map<ArrayRegion, Binding> take_bindings(const void* array);

// Likewise for the mappings in a range, which it holds until it dies.
class Unmapping {
 public:
  Unmapping(CUdeviceptr address, Bytes size);
  void take_back();

 private:
  std::pair<CUdeviceptr, Mapping> first_{};  // apart, since it is usually the only one
  std::vector<std::pair<CUdeviceptr, Mapping>> others_;
};

void restore_bindings(std::map<ArrayRegion, Binding>& bindings);
void release_bindings_of(const Context& context);

}  // namespace gpuguard
