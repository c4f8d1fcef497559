// Reads traces a line at a time.
#pragma once

#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

namespace gpuguard::report {

// The fields of every kind of line. docs/trace.md says which belong to which.
struct Record {
  std::string event, format, host, name, job, job_key, uuid, kind, call, error;
  std::uint64_t process, time, version, pid, gpu, total, limit, used, size, stack, id, code;
  std::vector<std::string> native, python, pids;
};

// Thrown by whoever is given a record that makes no sense. The reader adds the file and line.
struct BadRecord : std::runtime_error {
  using runtime_error::runtime_error;
};

// Merges the files in order of time. `progress` is given the fraction read. Throws std::runtime_error.
void read_records(const std::vector<std::string>& paths, const std::function<void(const Record&)>& take,
                  const std::function<void(double)>& progress);

}  // namespace gpuguard::report
