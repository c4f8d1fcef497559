// A ledger is a file in memory for one job on one card. Each process writes only its own slot, and proves
// that it lives by a lock on that slot's byte. No step holds anything that another process must wait for.
#pragma once

#include <array>
#include <cstddef>
#include <optional>

#include "policy/bytes.h"

namespace gpuguard::ledger {

// "ggledg", and the version. A file of zeros is a valid empty ledger.
inline constexpr std::uint64_t kMagic = 0x0001'6764'656c'6767;
inline constexpr std::size_t kSlots = 1024;
inline constexpr Bytes kMostBytes = (Bytes{1} << 48) - 1;

// One word, so that it changes at once. The generation tells a slot's new owner from its last.
struct alignas(8) Holding {
  std::uint64_t bytes : 48;
  std::uint64_t is_pending : 1;
  std::uint64_t generation : 15;
};

struct Member {
  std::int32_t pid;
  std::array<char, 28> name;
};

enum class Admission : std::uint32_t { none, claimed, granted };  // under GPUGUARD_WAIT

struct Description {
  std::array<char, 136> job;
  std::array<char, 48> uuid;
  std::int64_t ordinal;
  Bytes total;
  Bytes limit;
};

struct Layout {
  std::uint64_t magic;
  std::uint64_t changed_limit;  // by gpuguard set, sealed
  std::uint32_t slots_in_use;
  Admission admission;
  Description description;
  alignas(64) Bytes peak;
  std::uint64_t refusals;
  Bytes refused_bytes;
  alignas(64) std::array<Holding, kSlots> holdings;
  std::array<Member, kSlots> members;
};

// Check bits keep a damaged word from passing for a limit.
constexpr std::uint64_t seal(Bytes limit) {
  return limit | (((limit + 1) * 0x9e3779b97f4a7c15) & ~kMostBytes);
}

constexpr std::optional<Bytes> unseal(std::uint64_t word) {
  return word != 0 && seal(word & kMostBytes) == word ? std::optional(word & kMostBytes) : std::nullopt;
}

}  // namespace gpuguard::ledger
