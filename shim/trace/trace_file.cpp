#include "shim/trace/trace_file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <system_error>
#include <utility>

#include "policy/uncancellable.h"
#include "shim/log/output.h"

namespace gpuguard {
namespace {

// An earlier run may have been cut off in mid-line, by a full disk.
bool ends_in_mid_line(int descriptor) {
  const off_t size = lseek(descriptor, 0, SEEK_END);
  char last = '\n';
  return size > 0 && pread(descriptor, &last, 1, size - 1) == 1 && last != '\n';
}

}  // namespace

// The program may have closed our descriptor, and given its number to a file of its own.
bool TraceFile::is_still_open() const {
  struct stat status {};
  return fstat(descriptor_, &status) == 0 && status.st_ino == inode_ && status.st_dev == device_;
}

bool TraceFile::open_again() {
  const int opened =
      open(path_.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC | O_NOCTTY | O_NONBLOCK, 0666);
  if (opened < 0) return false;
  // Never one of the standard three, which the program may have closed and may still write to.
  descriptor_ = fcntl(opened, F_DUPFD_CLOEXEC, 3);
  close(opened);
  struct stat status {};
  rlimit largest{};
  if (fstat(descriptor_, &status) != 0 || getrlimit(RLIMIT_FSIZE, &largest) != 0) return false;
  device_ = status.st_dev;
  inode_ = status.st_ino;
  may_signal_ = !S_ISREG(status.st_mode) || largest.rlim_cur != RLIM_INFINITY;
  return true;
}

bool TraceFile::write(std::string_view text) const {
  const ssize_t written = may_signal_ ? 0 : ::write(descriptor_, text.data(), text.size());
  return written == std::ssize(text) || write_whole(descriptor_, text.substr(std::max<ssize_t>(written, 0)));
}

void TraceFile::append(std::string_view lines) {
  const Uncancellable uncancellable;
  const std::lock_guard lock(mutex_);
  if (has_stopped_) return;
  const bool is_open = is_still_open() || open_again();
  const bool is_started =
      is_open &&
      (header_.empty() || write((ends_in_mid_line(descriptor_) ? "\n" : "") + std::exchange(header_, "")));
  if (is_started && write(lines)) return;
  const std::string reason = std::generic_category().message(errno);
  problem_ = "cannot write GPUGUARD_TRACE " + path_ + ": " + reason + "; the trace stops here";
  has_stopped_ = true;
}

std::string TraceFile::take_problem() {
  if (!has_stopped_) return "";
  const std::lock_guard lock(mutex_);
  return std::exchange(problem_, "");
}

}  // namespace gpuguard
