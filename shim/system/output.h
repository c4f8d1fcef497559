// Writing from inside someone else's process.
#pragma once

#include <string>
#include <string_view>

namespace gpuguard {

std::string host_name();

// The program may change its folder later.
std::string absolute(const std::string& path);

// With %p and %h filled in, and absolute.
std::string expand_path(std::string_view pattern);

// Returns false and sets errno on failure. A closed pipe or a size limit raises no signal.
bool write_whole(int descriptor, std::string_view text);

// Opens the file each time: programs close descriptors that they did not open, and reuse the numbers.
bool append_to_file(const std::string& path, std::string_view text);

}  // namespace gpuguard
