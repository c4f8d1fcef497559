#include "policy/base/bytes.h"

#include <fmt/format.h>

#include <array>

namespace gpuguard {

std::string format_bytes(Bytes size) {
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto value = static_cast<double>(size);
  std::size_t unit = 0;
  for (; value >= kKiB; ++unit) value /= kKiB;
  return fmt::format("{:.4g} {}", value, kUnits.at(unit));
}

}  // namespace gpuguard
