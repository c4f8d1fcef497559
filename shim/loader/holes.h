// The routes to the driver that cannot be capped.
#pragma once

namespace gpuguard {

enum class Hole { second_driver, second_nvml, used_by_constructor, not_writable };

// Warns once, under a limit. It starts the session, since no hooked call may ever come.
void report_hole(Hole hole) noexcept;

}  // namespace gpuguard
