// What a report says of a run, for the terminal and the page alike.
#pragma once

#include "tools/report/analysis.h"

namespace gpuguard::report {

struct Table {
  std::string title;
  std::vector<std::pair<std::string, std::string>> rows;  // a figure, and what it belongs to
};

struct Summary {
  std::string title;
  std::string headline;
  std::vector<Table> tables;
  std::string suggestion;
};

// The part of the peak that no allocation accounts for.
inline constexpr const char* kOverhead = "contexts, code, rounding and pool reserves";

Summary summarise(const Run& run);
Table failures_of(const Analysis& analysis);
std::string as_text(const Analysis& analysis);

// "12.3 s"
std::string duration_text(std::uint64_t microseconds);

}  // namespace gpuguard::report
