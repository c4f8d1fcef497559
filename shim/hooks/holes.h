// The routes to the driver that cannot be capped.
#pragma once

#include <dlfcn.h>

#include "shim/events/call.h"

namespace gpuguard {

enum class Hole { second_driver, second_nvml, used_by_constructor, not_writable };

// Warns once, under a limit. It starts the session, since no hooked call may ever come.
void report_hole(Hole hole) noexcept;

// Whether this call is to the copy that is counted. If not, a limit has a hole, which is logged.
bool is_counted(const Hook& hook, Lmid_t home) noexcept;

}  // namespace gpuguard
