#include "diagnosis/facts/version.h"

#include <fmt/format.h>

#include <charconv>

namespace gpuguard::diagnosis {

std::optional<Version> Version::find(std::string_view text) {
  const char* end = text.data() + text.size();
  for (auto start = text.find_first_of("0123456789"); start != std::string_view::npos;) {
    Version version;
    std::size_t count = 0;
    const char* at = text.data() + start;
    while (true) {
      at = std::from_chars(at, end, version.parts[count++]).ptr;
      if (count == version.parts.size() || end - at < 2 || at[0] != '.' || at[1] < '0' || at[1] > '9') break;
      ++at;
    }
    version.text.assign(text.data() + start, at);
    if (count > 1) return version;
    start = text.find_first_of("0123456789", start + version.text.size());
  }
  return std::nullopt;
}

Version Version::of_cuda(int encoded) {
  return *find(fmt::format("{}.{}", encoded / 1000, encoded % 1000 / 10));
}

Version Version::of_cudnn(std::size_t encoded) {
  const std::size_t major = encoded < 90000 ? 1000 : 10000;
  return *find(fmt::format("{}.{}.{}", encoded / major, encoded % major / 100, encoded % 100));
}

}  // namespace gpuguard::diagnosis
