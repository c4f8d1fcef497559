// Memory from cuMemCreate. It goes only when its last reference, mapping and array binding has gone.
#pragma once

#include <memory>
#include <vector>

#include "shim/books/admission.h"

namespace gpuguard {

// Refunds its charge when the last holder lets go. That takes the lock, so no holder may die under it.
class Physical {
 public:
  explicit Physical(Card& on) : card(on) {}
  Physical(const Physical&) = delete;
  Physical& operator=(const Physical&) = delete;
  ~Physical();

  Card& card;
  Bytes size = 0;
};

bool settle_physical(Card& card, Reservation& reservation, CUmemGenericAllocationHandle handle, Bytes size);

// Null for host memory, imports and multicast objects.
std::shared_ptr<Physical> physical_of(CUmemGenericAllocationHandle handle);
std::shared_ptr<Physical> physical_at(CUdeviceptr address);

// These three accept null.
void add_reference(CUmemGenericAllocationHandle handle, std::shared_ptr<Physical> memory);
void add_mapping(CUdeviceptr address, Mapping mapping);
void update_binding(const CUarrayMapInfo& change);

// These take holders out of the books before the driver call, since handles and addresses are reused at once.
std::shared_ptr<Physical> take_reference(CUmemGenericAllocationHandle handle);
std::vector<std::pair<CUdeviceptr, Mapping>> take_mappings(CUdeviceptr address, Bytes size);
std::map<ArrayRegion, Binding> take_bindings(const void* array);

void restore_bindings(std::map<ArrayRegion, Binding>& bindings);
void release_bindings_of(const Context& context);

}  // namespace gpuguard
