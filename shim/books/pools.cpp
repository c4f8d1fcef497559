#include "shim/books/pools.h"

#include "shim/books/addresses.h"
#include "shim/books/queued_frees.h"
#include "shim/books/streams.h"

namespace gpuguard {
namespace {

class Reading {
 public:
  explicit Reading(const Pool& pool) : readings_before_(pool.readings.load(std::memory_order_acquire)) {
    const auto read = [&] {
      return pool.handle != nullptr
                 ? driver().cuMemPoolGetAttribute(pool.handle, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT,
                                                  &reserved_)
                 : driver().cuDeviceGetGraphMemAttribute(pool.card->ordinal(),
                                                         CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT, &reserved_);
    };
    // Twice, because for graph memory nothing else can stand in.
    for (int tries = 0; tries < 2 && !is_read_; ++tries) is_read_ = read() == CUDA_SUCCESS;
  }

  // Needs the lock. A reading that another has overtaken may be stale, so it cannot lower the charge.
  [[nodiscard]] Bytes charge_for(const Pool& pool, Bytes live) const {
    if (!is_read_) return std::max(pool.charged, round_up(live, kBlock));
    return pool.readings.load(std::memory_order_relaxed) == readings_before_
               ? reserved_
               : std::max<Bytes>(reserved_, pool.charged);
  }

 private:
  std::uint64_t readings_before_;
  cuuint64_t reserved_ = 0;
  bool is_read_ = false;
};

// Needs the lock.
void count_reading(Pool& pool, Bytes charge) {
  pool.charged = charge;
  pool.admitted = std::min(pool.admitted, charge);
  pool.readings.store(pool.readings.load(std::memory_order_relaxed) + 1, std::memory_order_release);
}

// Needs the lock.
bool try_charge(Pool& pool, Reservation& reservation, Bytes charge) {
  // The meter may have charged growth that another thread is about to give back, and this would pin it.
  if (charge > pool.admitted && pool.card->budget.is_overdrawn()) return false;
  if (!reservation.try_settle(pool.kind, minus(charge, pool.charged))) return false;
  pool.card->budget.refund(pool.kind, minus(pool.charged, charge));
  count_reading(pool, charge);
  pool.admitted = charge;
  return true;
}

// Needs the lock.
void drop_if_finished(Pool& pool) {
  if (!pool.is_destroyed || pool.live != 0) return;
  Card& card = *pool.card;
  card.budget.refund(pool.kind, pool.charged);
  measure_soon(card);
  card.pools.remove_if([&](const Pool& listed) { return &listed == &pool; });
}

// The upkeep mutex keeps them from being destroyed.
std::vector<Pool*> live_pools(Card& card) {
  std::vector<Pool*> pools;
  if (!card.has_pools) return pools;
  const Locked locked(books().lock);
  for (Pool& pool : card.pools) {
    if (!pool.is_destroyed) pools.push_back(&pool);
  }
  return pools;
}

}  // namespace

Pool* learn_pool(CUmemoryPool handle, Card* card, Kind kind) {
  const Locked locked(books().lock);
  const auto [entry, is_new] = books().pools.try_emplace(handle, nullptr);
  if (is_new && card != nullptr) {
    entry.value() = &card->pools.emplace_back(*card, kind, handle);
    card->has_pools = true;
  }
  return entry->second;
}

void learn_pool(CUmemoryPool handle, const CUmemLocation& location, CUmemAllocationType type) {
  const bool is_managed = type == CU_MEM_ALLOCATION_TYPE_MANAGED;
  Card* card = card_at(location);
  // A managed pool's location is only a preference: it can migrate to the card that uses it.
  if (card == nullptr && is_managed) {
    const Context* context = current_context();
    card = context != nullptr ? context->card : card_at(0);
  }
  if (card == nullptr) {
    learn_pool(handle, integrated_card(), Kind::pinned_pool);
  } else {
    learn_pool(handle, card, is_managed ? Kind::managed_pool : Kind::pool);
  }
}

void retire_pool(CUmemoryPool handle) {
  const Locked locked(books().lock);
  const auto entry = books().pools.find(handle);
  if (entry == books().pools.end()) return;
  Pool* pool = entry->second;
  books().pools.erase(entry);
  if (pool == nullptr) return;
  pool->is_destroyed = true;
  await_frees_into(*pool);
  drop_if_finished(*pool);
}

void return_to_pool(Pool& pool, Bytes size) {
  pool.live -= size;
  drop_if_finished(pool);
}

bool settle_pooled(Pool& pool, Reservation& reservation, CUdeviceptr address, Bytes size) {
  std::optional<RelaxedCapture> relaxed;
  if (books().is_capturing) relaxed.emplace();
  const Reading reading(pool);
  const Locked locked(books().lock);
  enter(books(), address, {size, pool.kind, &pool});
  if (!try_charge(pool, reservation, reading.charge_for(pool, pool.live + size))) {
    books().allocations.erase(address);
    return false;
  }
  pool.live += size;
  trace_allocation(books(), address, {size, pool.kind, &pool});
  return true;
}

void expect_graph_memory(Card& card) {
  const Locked locked(books().lock);
  if (card.graph_pool != nullptr || !card.is_measured) return;
  card.graph_pool = &card.pools.emplace_back(card, Kind::graph, nullptr);
  card.has_pools = true;
  books().has_graph_memory = true;
}

CUresult admit_graph(CUgraphExec graph, CUstream stream) {
  for (Card* card = books().cards; card != nullptr; card = card->next) {
    Pool* pool = card->graph_pool;
    if (pool == nullptr || is_capturing(stream)) continue;
    Bytes growth = 0;
    const auto upload = [&] {
      const CUresult uploaded = driver().cuGraphUpload(graph, stream);
      if (uploaded != CUDA_SUCCESS) measure_soon(*card);
      return uploaded == CUDA_ERROR_OUT_OF_MEMORY ? uploaded : CUDA_SUCCESS;
    };
    const auto settle = [&](Reservation& reservation) {
      const RelaxedCapture relaxed;
      const Reading reading(*pool);
      const Queue queue = queue_of(stream);
      const Locked locked(books().lock);
      watch(queue);
      const Bytes charge = reading.charge_for(*pool, 0);
      growth = minus(charge, pool->charged);
      return try_charge(*pool, reservation, charge);
    };
    const CUresult result = admit(
        *card, growth, [] { return cost_between(0, 0); }, upload, settle, [&] { make_room(*card); });
    if (result != CUDA_SUCCESS) return result;
  }
  return CUDA_SUCCESS;
}

void reread_pools(Card& card) {
  for (Pool* pool : live_pools(card)) {
    const Reading reading(*pool);
    const Locked locked(books().lock);
    const Bytes charge = reading.charge_for(*pool, pool->live);
    card.budget.correct(pool->kind, pool->charged, charge);
    count_reading(*pool, charge);
  }
}

void trim_pools(Card& card) {
  for (const Pool* pool : live_pools(card)) {
    if (pool->handle != nullptr) {
      driver().cuMemPoolTrimTo(pool->handle, std::size_t{0});
    } else {
      driver().cuDeviceGraphMemTrim(card.ordinal());
    }
  }
}

}  // namespace gpuguard
