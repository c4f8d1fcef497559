#pragma once

#include <chrono>
#include <string_view>

namespace gpuguard {

// Longer than any time that can be typed.
inline constexpr std::chrono::milliseconds kForever = std::chrono::years(100);

// "90s", "10 min", "1.5h", "1h30m". A bare number is seconds, as it is to sleep. Throws BadValue.
std::chrono::milliseconds parse_duration(std::string_view text);

}  // namespace gpuguard
