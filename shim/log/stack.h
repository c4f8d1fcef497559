#pragma once

#include <string>
#include <vector>

namespace gpuguard {

// The calling thread's stack without gpuguard's own frames, kept as addresses and named only when shown.
// Capture and name it outside locks: both take the dynamic loader's.
class Stack {
 public:
  // Empty if libunwind cannot be loaded.
  static Stack capture();

  // Innermost first: "cudaMalloc (libcudart.so.12+0x4e1a2)".
  [[nodiscard]] std::vector<std::string> frames() const;

  // Outermost first, a step for each library: "train (main) -> libcudart.so.12 (cudaMalloc)".
  [[nodiscard]] std::string summary() const;

 private:
  std::vector<void*> returns_;
};

}  // namespace gpuguard
