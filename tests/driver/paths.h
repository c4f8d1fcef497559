// Every way to take device memory, behind one interface.
#pragma once

#include <functional>
#include <span>

#include "tests/driver/card.h"

using Free = std::function<void()>;

struct Path {
  const char* name;
  // Takes about `size` bytes. Returns nothing if it is refused, and fails the test on any other error.
  Free (*take)(Size size);
  bool needs_simulator = false;
};

std::span<const Path> paths();
const Path& path_named(std::string_view name);

CUmemAllocationProp physical_on(CUmemLocationType type, int id);
CUmemoryPool pool_on(CUmemLocationType type, int id);
CUgraph graph_that_allocates(Size size, CUdeviceptr& address);
