// What the kernel tells of a process, this one or another.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace gpuguard {

// A null-terminated list of NAME=VALUE, like environ.
using Environment = const char* const*;

// "NAME=value", or null.
const char* entry_in(Environment environment, std::string_view name);
// Empty if it is unset.
std::string_view value_in(Environment environment, std::string_view name);

struct ProcessStatus {
  int parent = 0;
  int group = 0;
  std::uint64_t started_ns = 0;   // as boot_time_ns counts, rounded down to a clock tick
  std::uint64_t stack_start = 0;  // 0 for another user's process
  bool is_stopped = false;
  bool is_exiting = false;
  bool has_ended = false;  // It is a zombie, whose files are closed.
};

// From /proc. Nothing if the process has gone or is hidden, or if /proc shows another pid namespace.
std::optional<ProcessStatus> status_of(int pid);

std::uint64_t own_stack_start();

// The real uid. Nothing if /proc does not show the process.
std::optional<unsigned> owner_of(int pid);

// The number of a process's namespace of some kind, such as "mnt". 0 if /proc does not show it.
std::uint32_t namespace_of(const char* kind, const std::string& process = "self");

// Whether any process has this pid, a zombie included. It needs no descriptor.
bool is_pid_in_use(int pid);

// Whether the process that had this pid at `seen_ns` is still running, and has not begun to exit. It may have
// called exec.
bool is_still_running(int pid, std::uint64_t seen_ns);

}  // namespace gpuguard
