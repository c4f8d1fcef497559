#include "shim/system/environment.h"

#include <algorithm>
#include <cstdlib>

#include "shim/system/libraries.h"

namespace gpuguard {

void set_environment(const char* name, const char* value) {
  reinterpret_cast<decltype(&setenv)>(next_definition("setenv"))(name, value, 1);
  // The next setenv frees glibc's list, but main's envp and a dlmopen namespace expect the first to last.
  char** end = environ;
  while (*end != nullptr) ++end;
  if (auto* lasting = static_cast<char**>(std::calloc(end - environ + 1, sizeof *end))) {
    std::copy(environ, end, lasting);
    environ = lasting;
  }
}

}  // namespace gpuguard
