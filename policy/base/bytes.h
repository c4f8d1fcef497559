// Sizes, with arithmetic that saturates: a wrapped size would slip under any limit.
#pragma once

#include <cstdint>
#include <limits>
#include <string>

namespace gpuguard {

using Bytes = std::uint64_t;

inline constexpr Bytes kKiB = 1024;
inline constexpr Bytes kMiB = 1024 * kKiB;
inline constexpr Bytes kGiB = 1024 * kMiB;
inline constexpr Bytes kUnlimited = std::numeric_limits<Bytes>::max();

constexpr Bytes minus(Bytes a, Bytes b) { return a > b ? a - b : 0; }

constexpr Bytes plus(Bytes a, Bytes b) { return b > kUnlimited - a ? kUnlimited : a + b; }

constexpr Bytes times(Bytes a, Bytes b) {
  Bytes product = 0;
  return __builtin_mul_overflow(a, b, &product) ? kUnlimited : product;
}

constexpr Bytes round_up(Bytes size, Bytes step) { return plus(size, (step - size % step) % step); }

// "512 B", "1.5 GiB".
std::string format_bytes(Bytes size);

}  // namespace gpuguard
