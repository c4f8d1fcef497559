#include "policy/base/files.h"

#include <fcntl.h>
#include <glob.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <cstdlib>

#include "policy/base/text.h"

namespace gpuguard {

std::optional<std::string> read_file(const std::string& path, std::size_t most) {
  const int file = open(path.c_str(), O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
  if (file < 0) return std::nullopt;
  std::string text;
  std::array<char, 4096> buffer{};
  ssize_t count = 0;
  while (text.size() < most &&
         (count = read(file, buffer.data(), std::min(buffer.size(), most - text.size()))) > 0) {
    text.append(buffer.data(), static_cast<std::size_t>(count));
  }
  close(file);
  return count < 0 ? std::nullopt : std::optional(text);
}

std::string first_line(const std::string& path) {
  const std::string text = read_file(path, 4096).value_or("");
  return text.substr(0, text.find('\n'));
}

bool exists(const std::string& path) { return access(path.c_str(), F_OK) == 0; }

std::string link_target(const std::string& path) {
  std::string target(PATH_MAX, '\0');
  target.resize(std::max<ssize_t>(readlink(path.c_str(), target.data(), target.size()), 0));
  return target;
}

std::string resolved(const std::string& path) {
  std::array<char, PATH_MAX> buffer{};
  return realpath(path.c_str(), buffer.data()) != nullptr ? buffer.data() : path;
}

std::vector<std::string> matching(std::string_view folder, std::string_view pattern) {
  std::string escaped;
  for (const char c : folder) escaped += c == '/' ? std::string{c} : std::string{'\\', c};
  glob_t found{};
  glob((escaped + '/').append(pattern).c_str(), 0, nullptr, &found);
  std::vector<std::string> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  return paths;
}

std::optional<std::string> value_after(std::string_view text, std::string_view key) {
  for (const auto line : split(text, '\n')) {
    if (line.starts_with(key)) return std::string(cleaned(line.substr(key.size())));
  }
  return std::nullopt;
}

unsigned long long leading_number(const std::string& text, int base) {
  return std::strtoull(text.c_str(), nullptr, base);
}

}  // namespace gpuguard
