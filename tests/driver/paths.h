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
};

std::span<const Path> paths();
const Path& path_named(std::string_view name);

// Makes the calls that gpuguard makes for a request at the limit. It takes memory and rolls that back, and it
// uploads a graph, trims, and then uploads it again or never launches it.
Free take_as_at_the_limit(const Path& path, Size size, bool is_refused);

CUmemAllocationProp physical_on(CUmemLocationType type, int id);
CUmemoryPool pool_on(CUmemLocationType type, int id);
CUgraph graph_that_allocates(Size size, CUdeviceptr& address);
