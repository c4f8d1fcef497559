// A typed number, held exactly: a double would lose bytes, and strtod would follow the host's locale.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string_view>

namespace gpuguard {

using Wide = unsigned __int128;

inline constexpr std::string_view kNumberCharacters = "0123456789.";

struct Decimal {
  // `text` holds only kNumberCharacters. A number past 64 bits stays just past them.
  static std::optional<Decimal> parse(std::string_view text) {
    constexpr std::uint64_t kFinestScale = 10'000'000'000'000'000;
    const auto point = text.find('.');
    if (text.empty() || text == "." || point != text.rfind('.')) return std::nullopt;
    Decimal number;
    for (std::size_t i = 0; i < text.size() && number.scale < kFinestScale; ++i) {
      if (i == point) continue;
      if (i > point) number.scale *= 10;
      number.digits =
          std::min(number.digits * 10 + static_cast<unsigned>(text[i] - '0'), Wide{number.scale} << 64);
    }
    return number;
  }

  [[nodiscard]] Wide times(std::uint64_t unit) const {
    return digits / scale * unit + digits % scale * unit / scale;
  }

  Wide digits = 0;
  std::uint64_t scale = 1;
};

}  // namespace gpuguard
