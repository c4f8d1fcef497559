#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace gpuguard {

// Up to `most` bytes, or nothing if the file is absent or unreadable.
std::optional<std::string> read_file(const std::string& path, std::size_t most = 8 << 20);

// The first line, or "" if there is none.
std::string first_line(const std::string& path);

bool exists(const std::string& path);
// Where a symbolic link points, or "" if it is none.
std::string link_target(const std::string& path);
std::string resolved(const std::string& path);

// `pattern` is a glob within `folder`, whose own name is taken literally.
std::vector<std::string> matching(std::string_view folder, std::string_view pattern);

// The rest of the first line that starts with `key`, without the spaces around it.
std::optional<std::string> value_after(std::string_view text, std::string_view key);

unsigned long long leading_number(const std::string& text, int base = 10);

inline std::string_view file_name(std::string_view path) { return path.substr(path.rfind('/') + 1); }
inline std::string folder_of(std::string_view path) { return std::string(path.substr(0, path.rfind('/'))); }

}  // namespace gpuguard
