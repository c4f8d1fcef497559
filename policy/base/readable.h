#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>

namespace gpuguard {

// Whether eight bytes can be read there. The kernel reads a signal mask before it looks at the operation,
// so a bad operation probes an address and changes nothing.
inline bool is_readable(const void* address) {
  return address != nullptr &&
         syscall(SYS_rt_sigprocmask, ~0, address, nullptr, sizeof(std::uint64_t)) != 0 && errno != EFAULT;
}

}  // namespace gpuguard
