#include "shim/reporting/trace_file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <system_error>
#include <utility>

#include "policy/base/uncancellable.h"
#include "shim/system/output.h"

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
bool TraceFile::File::is_still_open() const {
  struct stat status {};
  return fstat(descriptor, &status) == 0 && status.st_ino == inode && status.st_dev == device;
}

bool TraceFile::File::open_again(const std::string& path) {
  const int opened =
      open(path.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC | O_NOCTTY | O_NONBLOCK, 0666);
  if (opened < 0) return false;
  // Never one of the standard three, which the program may have closed and may still write to.
  descriptor = fcntl(opened, F_DUPFD_CLOEXEC, 3);
  close(opened);
  struct stat status {};
  rlimit largest{};
  if (fstat(descriptor, &status) != 0 || getrlimit(RLIMIT_FSIZE, &largest) != 0) return false;
  device = status.st_dev;
  inode = status.st_ino;
  may_signal = !S_ISREG(status.st_mode) || largest.rlim_cur != RLIM_INFINITY;
  return true;
}

bool TraceFile::File::write(std::string_view text) const {
  const ssize_t written = may_signal ? 0 : ::write(descriptor, text.data(), text.size());
  return written == std::ssize(text) || write_whole(descriptor, text.substr(std::max<ssize_t>(written, 0)));
}

void TraceFile::append(std::string_view lines) {
  const Uncancellable uncancellable;
  const auto file = file_.lock();
  if (has_stopped_) return;
  const bool is_open = file->is_still_open() || file->open_again(path_);
  const bool is_started =
      is_open && (file->header.empty() || file->write((ends_in_mid_line(file->descriptor) ? "\n" : "") +
                                                      std::exchange(file->header, "")));
  if (is_started && file->write(lines)) return;
  const std::string reason = std::generic_category().message(errno);
  file->problem = "cannot write GPUGUARD_TRACE " + path_ + ": " + reason + "; the trace stops here";
  has_stopped_ = true;
}

std::string TraceFile::take_problem() {
  if (!has_stopped_) return "";
  return std::exchange(file_.lock()->problem, "");
}

}  // namespace gpuguard
