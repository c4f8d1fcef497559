#pragma once

#include "tools/report/analysis.h"

namespace gpuguard::report {

// One HTML file of bounded size, with no script and nothing from the network.
std::string as_page(const Analysis& analysis);

}  // namespace gpuguard::report
