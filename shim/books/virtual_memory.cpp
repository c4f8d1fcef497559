#include "shim/books/virtual_memory.h"

namespace gpuguard {
namespace {

// Needs the lock. Returns what the handle meant before, if it was released unseen.
std::shared_ptr<Physical> refer(CUmemGenericAllocationHandle handle, std::shared_ptr<Physical> memory) {
  PhysicalHandle& entry = books().handles[handle];
  entry.references = entry.memory == memory ? entry.references + 1 : 1;
  return std::exchange(entry.memory, std::move(memory));
}

ArrayRegion region_of(const CUarrayMapInfo& change) {
  const void* array = change.resource.array;
  if (change.subresourceType == CU_ARRAY_SPARSE_SUBRESOURCE_TYPE_MIPTAIL) {
    const auto& tail = change.subresource.miptail;
    return {array, {1, tail.layer, tail.offset, tail.size}};
  }
  const auto& tile = change.subresource.sparseLevel;
  return {array,
          {0, tile.level, tile.layer, tile.offsetX, tile.offsetY, tile.offsetZ, tile.extentWidth,
           tile.extentHeight, tile.extentDepth}};
}

}  // namespace

Physical::~Physical() {
  if (size == 0) return;
  const Locked locked(books().lock);
  card.budget.refund(kind, size);
  if (books().trace) books().trace->freed(card, kind, reinterpret_cast<std::uint64_t>(this), size);
}

bool settle_physical(Card& card, Kind kind, Reservation& reservation, CUmemGenericAllocationHandle handle,
                     Bytes size) {
  const auto memory = std::make_shared<Physical>(card, kind);
  std::shared_ptr<Physical> stale;
  const Locked locked(books().lock);
  if (!reservation.try_settle(kind, size)) return false;
  memory->size = size;
  if (books().trace)
    books().trace->allocated(card, kind, reinterpret_cast<std::uint64_t>(memory.get()), size);
  stale = refer(handle, memory);
  return true;
}

std::shared_ptr<Physical> physical_of(CUmemGenericAllocationHandle handle) {
  const Locked locked(books().lock);
  const auto entry = books().handles.find(handle);
  return entry != books().handles.end() ? entry->second.memory : nullptr;
}

std::shared_ptr<Physical> physical_at(CUdeviceptr address, CUmemGenericAllocationHandle handle) {
  if (auto memory = physical_of(handle)) return memory;
  const Locked locked(books().lock);
  const auto& mappings = books().mappings;
  auto entry = mappings.find(address);
  if (entry == mappings.end()) {
    entry = std::ranges::find_if(mappings,
                                 [&](const auto& one) { return address - one.first < one.second.size; });
  }
  return entry != mappings.end() ? entry->second.memory : nullptr;
}

void add_reference(CUmemGenericAllocationHandle handle, std::shared_ptr<Physical> memory) {
  if (!memory) return;
  const Locked locked(books().lock);
  memory = refer(handle, std::move(memory));
}

void add_mapping(CUdeviceptr address, Bytes size, CUmemGenericAllocationHandle handle) {
  Books& in = books();
  Mapping stale;
  const Locked locked(in.lock);
  const auto entry = in.handles.find(handle);
  stale =
      std::exchange(in.mappings[address], {entry != in.handles.end() ? entry->second.memory : nullptr, size});
}

void update_binding(const CUarrayMapInfo& change) {
  const bool is_map = change.memOperationType == CU_MEM_OPERATION_TYPE_MAP;
  Binding binding{is_map ? physical_of(change.memHandle.memHandle) : nullptr, current_context()};
  const Locked locked(books().lock);
  const auto entry = books().bindings.try_emplace(region_of(change)).first;
  std::swap(entry->second, binding);
  if (!entry->second.memory) books().bindings.erase(entry);
}

std::shared_ptr<Physical> take_reference(CUmemGenericAllocationHandle handle) {
  const Locked locked(books().lock);
  const auto entry = books().handles.find(handle);
  if (entry == books().handles.end()) return nullptr;
  if (--entry.value().references > 0) return entry->second.memory;
  auto memory = std::move(entry.value().memory);
  books().handles.erase(entry);
  return memory;
}

Unmapping::Unmapping(CUdeviceptr address, Bytes size) {
  const Locked locked(books().lock);
  auto& mappings = books().mappings;
  const auto take = [&](auto entry) {
    (first_.second.size != 0 ? others_.emplace_back() : first_) =
        std::pair(entry->first, std::move(entry.value()));
  };
  // Mappings nearly always follow one another with no gap, and then need no search.
  for (auto entry = mappings.find(address); entry != mappings.end(); entry = mappings.find(address)) {
    address += entry->second.size;
    size = minus(size, entry->second.size);
    take(entry);
    mappings.erase(entry);
    if (size == 0) return;
  }
  for (auto entry = mappings.begin(); entry != mappings.end();) {
    const bool is_inside = entry->first - address < size;
    if (is_inside) take(entry);
    entry = is_inside ? mappings.erase(entry) : std::next(entry);
  }
}

void Unmapping::take_back() {
  const Locked locked(books().lock);
  if (first_.second.size != 0) books().mappings.insert(first_);
  books().mappings.insert(others_.begin(), others_.end());
}

std::map<ArrayRegion, Binding> take_bindings(const void* array) {
  std::map<ArrayRegion, Binding> taken;
  const Locked locked(books().lock);
  auto& bindings = books().bindings;
  for (auto entry = bindings.lower_bound({array, {}});
       entry != bindings.end() && entry->first.first == array;) {
    taken.insert(bindings.extract(entry++));
  }
  return taken;
}

void restore_bindings(std::map<ArrayRegion, Binding>& bindings) {
  const Locked locked(books().lock);
  books().bindings.merge(bindings);
}

void release_bindings_of(const Context& context) {
  std::map<ArrayRegion, Binding> taken;
  const Locked locked(books().lock);
  auto& bindings = books().bindings;
  for (auto entry = bindings.begin(); entry != bindings.end();) {
    const auto here = entry++;
    if (here->second.context == &context) taken.insert(bindings.extract(here));
  }
}

}  // namespace gpuguard
