// The kinds of memory that a limit counts.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace gpuguard {

enum class Kind : std::uint8_t {
  linear,
  managed,
  paged,
  array,
  pool,
  managed_pool,
  pinned_pool,
  mapped,
  graph,
  pinned,
  implicit
};

inline constexpr std::array<std::string_view, 11> kKindNames{
    "allocations",    "managed", "paged arenas", "arrays",           "pools", "managed pools", "pinned pools",
    "virtual memory", "graphs",  "pinned host",  "contexts and code"};

// The card commits such memory only when it is touched.
constexpr bool is_committed_lazily(Kind kind) {
  return kind == Kind::managed || kind == Kind::paged || kind == Kind::managed_pool;
}

constexpr bool is_pooled(Kind kind) { return kind >= Kind::pool && kind <= Kind::pinned_pool; }

}  // namespace gpuguard
