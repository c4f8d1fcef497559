// Sets the frameworks' own growth switches.
#pragma once

#include "shim/reporting/log.h"

namespace gpuguard {

// Before main, because Python copies its environment at start.
void set_growth_switches_at_load();

// At the first CUDA call: covers a script that turned growth on itself, and logs what applies.
void set_growth_switches_late(Log& log);

}  // namespace gpuguard
