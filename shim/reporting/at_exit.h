// Failures that a program may get over, and that only its end can confirm.
#pragma once

#include "shim/reporting/explain.h"

namespace gpuguard {

// `explainer` is asked for only if there may be something to say, since making one reads the settings.
void explain_the_end(History& history, Explainer& (*explainer)(), bool has_failed);

}  // namespace gpuguard
