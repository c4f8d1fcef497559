#include "shim/tracking/mappings.h"

namespace gpuguard {
namespace {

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

// NOLINTNEXTLINE(*value-param): the caller's reference ends here
void Mappings::drop(Memory memory, const Locked& locked, Outbox& events) {
  if (memory.use_count() != 1) return;
  const auto [card, kind, size, serial] = *memory;
  card->budget(locked).refund(kind, size);
  if (events.is_traced()) events.add(MemoryChanged{&card->facts, true, kind, serial, size});
}

// What the handle meant before, if anything else, was released unseen.
void Mappings::refer(PhysicalHandle handle, Memory memory, const Locked& locked, Outbox& events) {
  if (!memory) return;
  References& entry = state_[locked].handles[handle.value];
  entry.count = entry.memory == memory ? entry.count + 1 : 1;
  drop(std::exchange(entry.memory, std::move(memory)), locked, events);
}

bool Mappings::settle(Card& card, Kind kind, PhysicalHandle handle, Bytes size, Reservation& reservation,
                      const Locked& locked, Outbox& events) {
  auto memory = std::make_shared<const Physical>(Physical{&card, kind, size, cards_.next_serial(locked)});
  if (!reservation.try_settle(kind, size, locked)) return false;
  if (events.is_traced()) events.add(MemoryChanged{&card.facts, false, kind, memory->serial, size});
  refer(handle, std::move(memory), locked, events);
  return true;
}

Mappings::Memory Mappings::memory_of(PhysicalHandle handle, const Locked& locked) const {
  const auto& handles = state_[locked].handles;
  const auto entry = handles.find(handle.value);
  return entry != handles.end() ? entry->second.memory : nullptr;
}

Mappings::Memory Mappings::memory_at(CUdeviceptr address, const Locked& locked) const {
  const auto& mappings = state_[locked].mappings;
  auto entry = mappings.find(address);
  if (entry == mappings.end())
    entry = std::ranges::find_if(mappings,
                                 [&](const auto& one) { return address - one.first < one.second.size; });
  return entry != mappings.end() ? entry->second.memory : nullptr;
}

// A handle is forgotten at its last release, and then only a mapping still knows its memory.
void Mappings::retain(PhysicalHandle handle, CUdeviceptr address, const Locked& locked, Outbox& events) {
  Memory memory = memory_of(handle, locked);
  refer(handle, memory || address == 0 ? std::move(memory) : memory_at(address, locked), locked, events);
}

void Mappings::map(Extent range, PhysicalHandle handle, const Locked& locked, Outbox& events) {
  Mapping stale =
      std::exchange(state_[locked].mappings[range.address], {memory_of(handle, locked), range.size});
  drop(std::move(stale.memory), locked, events);
}

void Mappings::bind(const CUarrayMapInfo& change, const Owner* context, const Locked& locked,
                    Outbox& events) {
  const bool is_map = change.memOperationType == CU_MEM_OPERATION_TYPE_MAP;
  auto& bindings = state_[locked].bindings;
  const auto entry = bindings.try_emplace(region_of(change)).first;
  Binding before = std::exchange(
      entry->second, {is_map ? memory_of({change.memHandle.memHandle}, locked) : nullptr, context});
  if (!entry->second.memory) bindings.erase(entry);
  drop(std::move(before.memory), locked, events);
}

void Mappings::unbind_all_of(const Owner& context, const Locked& locked, Outbox& events) {
  auto& bindings = state_[locked].bindings;
  for (auto entry = bindings.begin(); entry != bindings.end();) {
    const auto here = entry++;
    if (here->second.context == &context)
      drop(std::move(bindings.extract(here).mapped().memory), locked, events);
  }
}

Mappings::Leaving Mappings::take_out(PhysicalHandle handle, const Locked& locked, Outbox& /*events*/) {
  auto& handles = state_[locked].handles;
  const auto entry = handles.find(handle.value);
  if (entry == handles.end()) return {};
  Leaving leaving{{handle, entry->second.memory}};
  if (--entry.value().count == 0) handles.erase(entry);
  return leaving;
}

Mappings::Leaving Mappings::take_out(Extent range, const Locked& locked, Outbox& /*events*/) {
  auto& mappings = state_[locked].mappings;
  auto [address, size] = range;
  Leaving leaving;
  const auto take = [&](auto entry) {
    (leaving.mapping.second.size != 0 ? leaving.more_mappings.emplace_back() : leaving.mapping) =
        std::pair(entry->first, std::move(entry.value()));
  };
  // Mappings nearly always follow one another with no gap, and then need no search.
  for (auto entry = mappings.find(address); entry != mappings.end(); entry = mappings.find(address)) {
    address += entry->second.size;
    size = minus(size, entry->second.size);
    take(entry);
    mappings.erase(entry);
    if (size == 0) return leaving;
  }
  for (auto entry = mappings.begin(); entry != mappings.end();) {
    const bool is_inside = entry->first - address < size;
    if (is_inside) take(entry);
    entry = is_inside ? mappings.erase(entry) : std::next(entry);
  }
  return leaving;
}

Mappings::Leaving Mappings::take_out(ArrayHandle array, const Locked& locked, Outbox& /*events*/) {
  auto& bindings = state_[locked].bindings;
  Leaving leaving;
  for (auto entry = bindings.lower_bound({array.array, {}});
       entry != bindings.end() && entry->first.first == array.array;)
    leaving.bindings.insert(bindings.extract(entry++));
  return leaving;
}

void Mappings::finish(Leaving& leaving, const Locked& locked, Outbox& events) {
  drop(std::move(leaving.reference.second), locked, events);
  drop(std::move(leaving.mapping.second.memory), locked, events);
  for (auto& [address, mapping] : leaving.more_mappings) drop(std::move(mapping.memory), locked, events);
  for (auto& [region, binding] : leaving.bindings) drop(std::move(binding.memory), locked, events);
}

void Mappings::put_back(Leaving& leaving, const Locked& locked, Outbox& events) {
  State& state = state_[locked];
  refer(leaving.reference.first, leaving.reference.second, locked, events);
  if (leaving.mapping.second.size != 0) state.mappings.insert(leaving.mapping);
  state.mappings.insert(leaving.more_mappings.begin(), leaving.more_mappings.end());
  state.bindings.merge(leaving.bindings);
  finish(leaving, locked, events);
}

}  // namespace gpuguard
