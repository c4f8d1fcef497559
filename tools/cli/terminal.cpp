#include "tools/cli/terminal.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdlib>

namespace gpuguard::cli {

std::string coloured(Colour colour, std::string_view text) {
  const char* no_colour = std::getenv("NO_COLOR");
  if (isatty(STDOUT_FILENO) == 0 || (no_colour != nullptr && *no_colour != '\0')) return std::string(text);
  return fmt::format("\x1b[{}m{}\x1b[0m", static_cast<int>(colour), text);
}

std::string without_home(std::string text) {
  const char* variable = std::getenv("HOME");
  const std::string home = std::string(variable != nullptr ? variable : "") + '/';
  for (auto at = text.find(home); home.size() > 2 && at != std::string::npos; at = text.find(home, at + 1)) {
    if (at == 0 || text[at - 1] == ' ') text.replace(at, home.size(), "~/");
  }
  return text;
}

}  // namespace gpuguard::cli
