#pragma once

#include <string>
#include <string_view>

namespace gpuguard::cli {

enum class Colour { bold = 1, red = 31, green = 32, yellow = 33 };

// Plain when stdout is not a terminal, or NO_COLOR is set.
std::string coloured(Colour colour, std::string_view text);

// With the user's home folder as ~, so that it can go into a bug report.
std::string without_home(std::string text);

}  // namespace gpuguard::cli
