#include "tools/simulator/driver/state.h"

namespace gpusim {
namespace {

// A handle is its memory's address, so a released one's value comes back, as it does on a card.
CUmemGenericAllocationHandle enter_handle(std::shared_ptr<Physical> memory) {
  const auto handle = reinterpret_cast<CUmemGenericAllocationHandle>(memory.get());
  state().handles[handle] = std::move(memory);
  return handle;
}

const std::shared_ptr<Physical>& memory_of(CUmemGenericAllocationHandle handle) {
  const auto found = state().handles.find(handle);
  require(found != state().handles.end());
  return found->second;
}

}  // namespace
}  // namespace gpusim

using namespace gpusim;

extern "C" {

CUresult cuMemGetAllocationGranularity(std::size_t* granularity, const CUmemAllocationProp* /*properties*/,
                                       CUmemAllocationGranularity_flags /*option*/) {
  return call(__func__, [&] { store(granularity, kBlock); });
}

CUresult cuMemAddressReserve(CUdeviceptr* address, std::size_t size, std::size_t /*alignment*/,
                             CUdeviceptr /*wanted*/, unsigned long long /*flags*/) {
  return call(__func__, [&] {
    const auto start = state().addresses.take(round_up(size, kBlock));
    require(start.has_value(), CUDA_ERROR_OUT_OF_MEMORY);
    store(address, *start);
  });
}

CUresult cuMemAddressFree(CUdeviceptr address, std::size_t size) {
  return call(__func__, [&] { state().addresses.give({address, round_up(size, kBlock)}); });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, std::size_t size,
                     const CUmemAllocationProp* properties, unsigned long long /*flags*/) {
  return call(__func__, [&] {
    require(handle != nullptr && properties != nullptr && size != 0 && size % kBlock == 0);
    const auto [card, use] = payer_at(properties->location);
    take(card, size, use);
    *handle = enter_handle(std::make_shared<Physical>(card, size, use));
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return call(__func__, [&] {
    if (--memory_of(handle)->references == 0) state().handles.erase(handle);
  });
}

CUresult cuMemMap(CUdeviceptr address, std::size_t size, std::size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long /*flags*/) {
  return call(__func__, [&] {
    require(offset == 0 && size <= memory_of(handle)->size);
    require(state().mappings.try_emplace(address, memory_of(handle), size).second);
  });
}

CUresult cuMemUnmap(CUdeviceptr address, std::size_t size) {
  return call(__func__, [&] {
    auto& mappings = state().mappings;
    require(mappings.contains(address) && mappings[address].second <= size);
    mappings.erase(mappings.find(address), mappings.lower_bound(address + size));
  });
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* pointer) {
  return call(__func__, [&] {
    const auto address = reinterpret_cast<Address>(pointer);
    auto mapping = state().mappings.upper_bound(address);
    require(handle != nullptr && mapping != state().mappings.begin());
    const auto& [memory, size] = (--mapping)->second;
    require(address < mapping->first + size);
    ++memory->references;
    *handle = enter_handle(memory);
  });
}

// What is imported belongs to some other process, and takes nothing more from the card.
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* /*shareable*/,
                                        CUmemAllocationHandleType /*type*/) {
  return call(__func__, [&] { store(handle, enter_handle(std::make_shared<Physical>(-1, ~Size{0}))); });
}

}  // extern "C"
