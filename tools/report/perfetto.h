#pragma once

#include <ostream>

#include "tools/report/analysis.h"

namespace gpuguard::report {

// Writes the Trace Event JSON that Perfetto opens: a counter for each process and card, and a mark for each
// refusal and failure.
class PerfettoWriter {
 public:
  explicit PerfettoWriter(std::ostream& out);

  void add(const Record& record, const Holder* holder);
  void finish();

 private:
  std::ostream& out_;
  const char* separator_ = "\n";
  // Perfetto's process ids have 32 bits, and real pids repeat.
  std::unordered_map<std::uint64_t, std::size_t> numbers_;
};

}  // namespace gpuguard::report
