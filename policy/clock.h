#pragma once

#include <cstdint>
#include <ctime>

namespace gpuguard {

// It moves in ticks of a few milliseconds, and costs a few nanoseconds.
inline std::int64_t coarse_time_ms() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
}

// It changes about every 100 microseconds, and costs less than half of what a precise clock does.
inline std::uint64_t fine_tick() {
#if defined(__aarch64__)
  std::uint64_t count = 0;
  std::uint64_t frequency = 0;
  asm volatile("mrs %0, cntvct_el0\n mrs %1, cntfrq_el0" : "=r"(count), "=r"(frequency));
  return count / (frequency / 10'000);
#else
  return __builtin_ia32_rdtsc() >> 18;
#endif
}

}  // namespace gpuguard
