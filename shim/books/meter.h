// Measures what changes with no allocation call: implicit memory, and the reserves of pools.
#pragma once

#include <optional>

#include "policy/clock.h"
#include "shim/books/card.h"

namespace gpuguard {

inline constexpr std::int64_t kMeasureEveryMs = 100;

void measure(Card& card);
void measure_unless_busy(Card& card);

inline void measure_if_due(Card& card) {
  if (coarse_time_ms() >= card.next_measurement_ms.load(std::memory_order_relaxed)) [[unlikely]] {
    measure_unless_busy(card);
  }
}

// Has the next hook measure before it admits or reports anything.
inline void measure_soon(Card& card) { card.next_measurement_ms = 0; }

// What the job has in use on the card, as up to date as a memory query needs it.
Bytes current_use(Card& card);

// Before a refusal: gives back what pools hold idle, and measures again.
void make_room(Card& card);

// The driver's own figures, if this thread's context is on the card.
std::optional<MemoryFigures> real_figures(const Card& card);

}  // namespace gpuguard
