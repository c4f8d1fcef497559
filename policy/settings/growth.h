// The growth policy: frameworks' own switches, and which allocations count as an arena.
#pragma once

#include <span>

#include "policy/base/bytes.h"

namespace gpuguard {

struct GrowthSwitch {
  const char* framework;
  const char* variable;
  const char* value;
  // For a switch that is read before CUDA starts, or from the copy of the environment that Python makes at
  // start: a folder or library that shows that the framework is loaded. Null for any other.
  const char* early_only_marker;
};

std::span<const GrowthSwitch> growth_switches();

inline constexpr Bytes kSmallestArena = 256 * kMiB;

constexpr bool is_arena(Bytes size, Bytes shown_free) {
  return size >= kSmallestArena && size >= shown_free / 2;
}

}  // namespace gpuguard
