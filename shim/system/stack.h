#pragma once

#include <span>
#include <string>
#include <vector>

#include "shim/system/python_stack.h"

namespace gpuguard {

// Fills `returns` with this thread's return addresses, and returns how many there are.
// Without libunwind, the compiler's slower unwinder serves.
std::size_t capture_native(std::span<void*> returns);

struct PythonLine {
  std::string file;
  int line;
  std::string function;
};

// The calling thread's stack without gpuguard's own frames. Native frames are named only when they are shown.
// Capture and name it outside locks: both take the dynamic loader's.
class Stack {
 public:
  static Stack capture();
  Stack(std::span<void* const> returns, std::span<const PythonFrame> python);

  // Innermost first: "cudaMalloc (libcudart.so.12+0x4e1a2)". In a Python program the interpreter's own frames
  // give way to its lines: "train.py:12 in main".
  [[nodiscard]] std::vector<std::string> frames() const;
  [[nodiscard]] std::vector<std::string> native_frames() const;
  [[nodiscard]] std::vector<std::string> python_frames() const;

  // Outermost first, a step for each library: "train.py:12 in main -> libcudart.so.12 (cudaMalloc)".
  [[nodiscard]] std::string summary() const;

  // The path of the library or program that made the hooked call.
  [[nodiscard]] std::string caller() const;

 private:
  std::vector<void*> returns_;
  std::vector<PythonLine> python_;
};

}  // namespace gpuguard
