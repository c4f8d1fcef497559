#include "shim/tracking/pools.h"

#include "policy/memory/blocks.h"

namespace gpuguard {

Pool* Pools::learn(CUmemoryPool handle, Card* card, Kind kind) {
  const Locked locked(lock_);
  State& state = state_[locked];
  const auto [entry, is_new] = state.by_handle.try_emplace(handle, nullptr);
  if (is_new && card != nullptr) {
    entry.value() = &state.cards[*card].pools.emplace_back(*card, kind, handle);
    has_any_ = true;
  }
  return entry->second;
}

void Pools::expect_graph_memory(Card& card) {
  const Locked locked(lock_);
  OnCard& on_card = state_[locked].cards[card];
  if (on_card.graph_memory != nullptr || !card.is_measured) return;
  on_card.graph_memory = &on_card.pools.emplace_back(card, Kind::graph, nullptr);
  has_any_ = has_graph_memory_ = true;
}

Pool* Pools::mark_destroyed(CUmemoryPool handle, const Locked& locked) {
  auto& by_handle = state_[locked].by_handle;
  const auto entry = by_handle.find(handle);
  if (entry == by_handle.end()) return nullptr;
  Pool* pool = entry->second;
  by_handle.erase(entry);
  if (pool != nullptr) pool->state_[locked].is_destroyed = true;
  return pool;
}

void Pools::give_back(Pool& pool, Bytes size, const Locked& locked) {
  Pool::State& state = pool.state_[locked];
  state.live -= size;
  if (!state.is_destroyed || state.live != 0) return;
  Card& card = *pool.card;
  card.budget(locked).refund(pool.kind, state.charged);
  card.measure_soon();
  state_[locked].cards[card].pools.remove_if([&](const Pool& listed) { return &listed == &pool; });
}

PoolReading Pools::read(const Pool& pool) {
  const Driver& driver = cuda_.driver();
  PoolReading reading{pool.readings_.load(std::memory_order_acquire), std::nullopt};
  // Twice, because for graph memory nothing else can stand in.
  for (int tries = 0; tries < 2 && !reading.reserved; ++tries) {
    cuuint64_t reserved = 0;
    const CUresult result =
        pool.handle != nullptr
            ? driver.cuMemPoolGetAttribute(pool.handle, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &reserved)
            : driver.cuDeviceGetGraphMemAttribute(pool.card->ordinal(),
                                                  CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT, &reserved);
    if (result == CUDA_SUCCESS) reading.reserved = reserved;
  }
  return reading;
}

// A reading that another has overtaken may be stale, so it cannot lower the charge.
Bytes Pools::charge_for(const Pool& pool, const PoolReading& reading, Bytes taken, const Locked& locked) {
  const Pool::State& state = pool.state_[locked];
  if (!reading.reserved) return std::max(state.charged, round_up(state.live + taken, kBlock));
  const bool is_latest = pool.readings_.load(std::memory_order_relaxed) == reading.readings_before;
  return is_latest ? *reading.reserved : std::max(*reading.reserved, state.charged);
}

Bytes Pools::growth(const Pool& pool, const PoolReading& reading, Bytes taken, const Locked& locked) {
  return minus(charge_for(pool, reading, taken, locked), pool.state_[locked].charged);
}

void Pools::count_reading(Pool& pool, Bytes charge, const Locked& locked) {
  Pool::State& state = pool.state_[locked];
  state.charged = charge;
  state.admitted = std::min(state.admitted, charge);
  pool.readings_.store(pool.readings_.load(std::memory_order_relaxed) + 1, std::memory_order_release);
}

bool Pools::try_charge(Pool& pool, const PoolReading& reading, Bytes taken, Reservation& reservation,
                       const Locked& locked) {
  Pool::State& state = pool.state_[locked];
  Budget& budget = pool.card->budget(locked);
  const Bytes charge = charge_for(pool, reading, taken, locked);
  // The meter may have charged growth that another thread is about to give back, and this would pin it.
  if (charge > state.admitted && budget.is_overdrawn()) return false;
  if (!reservation.try_settle(pool.kind, minus(charge, state.charged), locked)) return false;
  budget.refund(pool.kind, minus(state.charged, charge));
  count_reading(pool, charge, locked);
  state.admitted = charge;
  state.live += taken;
  return true;
}

std::vector<Pool*> Pools::live_pools(const Card& card, const HandlesHeld& /*held*/) {
  std::vector<Pool*> pools;
  if (!has_any_) return pools;
  const Locked locked(lock_);
  for (Pool& pool : state_[locked].cards[card].pools) {
    if (!pool.is_destroyed(locked)) pools.push_back(&pool);
  }
  return pools;
}

void Pools::reread(Card& card, const HandlesHeld& held) {
  for (Pool* pool : live_pools(card, held)) {
    const PoolReading reading = read(*pool);
    const Locked locked(lock_);
    const Bytes charge = charge_for(*pool, reading, 0, locked);
    card.budget(locked).correct(pool->kind, pool->state_[locked].charged, charge);
    count_reading(*pool, charge, locked);
  }
}

void Pools::trim(Card& card, const HandlesHeld& held) {
  for (const Pool* pool : live_pools(card, held)) {
    if (pool->handle != nullptr) {
      cuda_.driver().cuMemPoolTrimTo(pool->handle, std::size_t{0});
    } else {
      cuda_.driver().cuDeviceGraphMemTrim(card.ordinal());
    }
  }
}

}  // namespace gpuguard
