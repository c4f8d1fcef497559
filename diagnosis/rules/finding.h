#pragma once

#include <string>

namespace gpuguard::diagnosis {

// A cause that a rule has found, with its evidence and its fix.
struct Finding {
  std::string cause;
  bool is_certain = false;
  std::string evidence;
  std::string fix;
};

}  // namespace gpuguard::diagnosis
