#include <cstdio>

#include "tools/cli/commands.h"
#include "tools/cli/installation.h"

namespace gpuguard::cli {

void add_path(CLI::App& app) {
  app.add_subcommand("path", "Print the library's path, for LD_PRELOAD")
      ->footer("Example:\n  LD_PRELOAD=$(gpuguard path) GPUGUARD_LIMIT=8G python train.py")
      ->callback([] { std::puts(library_path().c_str()); });
}

}  // namespace gpuguard::cli
