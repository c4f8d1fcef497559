#pragma once

#include <cstdint>
#include <ctime>

namespace gpuguard {

inline constexpr std::uint64_t kMillisecondNs = 1'000'000;
inline constexpr std::uint64_t kSecondNs = 1000 * kMillisecondNs;

// It moves in ticks of a few milliseconds, and costs a few nanoseconds.
inline std::int64_t coarse_time_ms() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
}

// The clock of the start times in /proc. Every process on the machine shares it, and it never steps.
inline std::uint64_t boot_time_ns() {
  timespec now;
  clock_gettime(CLOCK_BOOTTIME, &now);
  return now.tv_sec * kSecondNs + now.tv_nsec;
}

}  // namespace gpuguard
