// What the generated entry points are made of.
#pragma once

#include <span>
#include <string_view>

#include "tools/simulator/faults.h"

namespace gpusim {

struct EntryPoint {
  std::string_view base;
  int version;
  bool is_per_thread;
  int (*function)();
};

// Sorted by base name; then the legacy forms, and then the per-thread ones, each by version.
std::span<const EntryPoint> entry_points();

}  // namespace gpusim

#define GPUSIM_STUB(symbol, code) \
  extern "C" [[gnu::weak]] int symbol() { return gpusim::stub_result(#symbol, code); }

#if defined(__aarch64__)
#define GPUSIM_JUMP "b "
#else
#define GPUSIM_JUMP "jmp "
#endif

// A per-thread-stream twin that behaves as the plain form, at an address of its own.
#define GPUSIM_TWIN(twin, plain)                                                                         \
  extern "C" int twin();                                                                                 \
  asm(".pushsection .text\n.weak " #twin "\n.type " #twin ", %function\n" #twin ":\n" GPUSIM_JUMP #plain \
      "\n.popsection\n");
