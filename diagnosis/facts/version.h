#pragma once

#include <array>
#include <compare>
#include <optional>
#include <string>
#include <string_view>

namespace gpuguard::diagnosis {

// Compared by number, since some programs print 515.48.07 as 515.48.7.
struct Version {
  // The first "N.N" or longer in the text.
  static std::optional<Version> find(std::string_view text);
  // 12040 is 12.4.
  static Version of_cuda(int encoded);
  // 7605 is 7.6.5, and 91002 is 9.10.2.
  static Version of_cudnn(std::size_t encoded);

  auto operator<=>(const Version& other) const { return parts <=> other.parts; }
  bool operator==(const Version& other) const { return parts == other.parts; }

  std::array<int, 4> parts{};
  std::string text;
};

// From CUDA 11 on, any driver of the same major version will do.
inline bool is_too_new(const Version& runtime, const Version& driver) {
  return runtime.parts[0] >= 11 ? runtime.parts[0] > driver.parts[0] : runtime > driver;
}

}  // namespace gpuguard::diagnosis
