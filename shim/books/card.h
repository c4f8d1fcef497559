// What this process holds on one card. Unless a member is constant or atomic, Books::lock guards it.
#pragma once

#include <cuda.h>

#include <array>
#include <atomic>
#include <list>
#include <memory>
#include <optional>

#include "policy/blocks.h"
#include "policy/budget.h"
#include "policy/implicit_memory.h"
#include "policy/view.h"

namespace gpuguard {

struct Card;

// What an allocation's life is tied to.
struct Owner {
  Card* card;
};

// Guesses at a context's implicit memory, for where NVML cannot tell.
struct Estimates {
  Bytes base = 0;
  Bytes code = 0;
  Bytes late = 0;      // streams, and code that launches load
  Bytes reserved = 0;  // stacks and the like
  Bytes heap = 0;
  Bytes printf_buffer = 0;
  Bytes abandoned = 0;  // blocks whose queued free the driver will never finish

  [[nodiscard]] Bytes sum() const { return base + code + late + reserved + heap + printf_buffer + abandoned; }
};

struct Context : Owner {
  bool is_live = false;
  int attachments = 1;
  Estimates estimates{};
  Bytes stack_size = 0;
};

// Memory that the driver keeps in reserve, and that we charge as it reports it.
struct Pool : Owner {
  Pool(Card& on, Kind of, CUmemoryPool driver_handle) : Owner{&on}, kind(of), handle(driver_handle) {}

  const Kind kind;
  CUmemoryPool handle;  // Null for the card's graph memory.
  Bytes charged = 0;
  Bytes admitted = 0;  // the part of that which was seen to fit
  Bytes live = 0;
  std::atomic<std::uint64_t> readings = 0;
  bool is_destroyed = false;
};

struct CardFacts {
  CardName name;
  Bytes total = 0;
  Bytes resident_threads = 0;
  bool is_integrated = false;
  bool can_page = false;
};

struct Card {
  Card(const CardFacts& found, const Settings& settings, std::unique_ptr<ledger::Share> own_share)
      : facts(found),
        share(std::move(own_share)),
        first_view(View::of(settings, share ? share->limit() : kUnlimited, found.total)),
        is_measured(share != nullptr),
        // CUDA cannot start on a bad setting, but should a program get past that, it gets nothing.
        budget(settings.errors.empty() ? kUnlimited : 0) {
    if (share) budget.share_through(*share);
  }

  [[nodiscard]] int ordinal() const { return facts.name.ordinal; }
  // With the limit as it is now.
  [[nodiscard]] View view() const {
    return {budget.limit(), std::min(first_view.headroom,
                                     first_view.limit == budget.limit() ? kUnlimited : budget.limit() / 2)};
  }
  Blocks& blocks_of(Kind kind) { return blocks[static_cast<std::size_t>(kind)]; }

  const CardFacts facts;
  const std::unique_ptr<ledger::Share> share;  // Null on a card that is not measured.
  const View first_view;
  const bool is_measured;
  Card* next = nullptr;  // Set before the card is published.

  std::atomic<bool> has_waited = false;
  Budget budget;
  // Even an empty reservation stands for a call that may change the card.
  std::uint64_t reservations_made = 0;
  std::uint64_t reservations_ended = 0;
  std::array<Blocks, kKindNames.size()> blocks;
  // Also stands for green contexts, and for any other that was not seen being created.
  Context primary{{this}};
  std::atomic<int> primary_retains = 0;  // Those that were seen, so the driver has at least as many.
  bool is_primary_reserved = false;      // A thread is making it.
  Bytes estimated = 0;                   // The sum over its contexts
  Bytes implicit_when_measured = 0;
  std::optional<std::int64_t> unexplained;  // In use beyond the books and estimates, when last measured
  std::optional<std::int64_t> late_memory_due_ms;
  std::list<Pool> pools;
  std::atomic<bool> has_pools = false;
  std::atomic<Pool*> graph_pool = nullptr;
  OwnEntry own_entry;
  std::atomic<const void*> nvml_handle = nullptr;
  std::atomic<std::int64_t> next_measurement_ms = 0;
};

}  // namespace gpuguard
