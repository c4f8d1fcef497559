#include "shim/system/output.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <csignal>

#include "policy/base/saved_errno.h"

namespace gpuguard {
namespace {

// Blocks the signals that a failed write sends to its own thread, and discards any that the write caused.
class WriteSignalsHeld {
 public:
  WriteSignalsHeld() {
    sigset_t pending;
    sigpending(&pending);
    sigemptyset(&held_);
    for (const int signal : {SIGPIPE, SIGXFSZ}) {
      if (sigismember(&pending, signal) == 0) sigaddset(&held_, signal);
    }
    pthread_sigmask(SIG_BLOCK, &held_, &before_);
  }
  WriteSignalsHeld(const WriteSignalsHeld&) = delete;
  WriteSignalsHeld& operator=(const WriteSignalsHeld&) = delete;
  ~WriteSignalsHeld() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

  void discard() const {
    const SavedErrno saved_errno;
    const timespec no_wait{};
    sigtimedwait(&held_, nullptr, &no_wait);
  }

 private:
  sigset_t held_{};
  sigset_t before_{};
};

}  // namespace

std::string absolute(const std::string& path) {
  std::array<char, PATH_MAX> folder{};
  if (path.starts_with('/') || getcwd(folder.data(), folder.size()) == nullptr) return path;
  return std::string(folder.data()) + '/' + path;
}

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 2> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string expand_path(std::string_view pattern) {
  std::string path;
  while (!pattern.empty()) {
    const bool is_field = pattern.starts_with("%p") || pattern.starts_with("%h");
    if (is_field) {
      path += pattern[1] == 'p' ? std::to_string(getpid()) : host_name();
    } else {
      path += pattern[0];
    }
    pattern.remove_prefix(is_field ? 2 : 1);
  }
  return absolute(path);
}

bool write_whole(int descriptor, std::string_view text) {
  const WriteSignalsHeld signals;
  while (!text.empty()) {
    const ssize_t written = write(descriptor, text.data(), text.size());
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) {
      if (errno == EPIPE || errno == EFBIG) signals.discard();
      return false;
    }
    text.remove_prefix(static_cast<std::size_t>(written));
  }
  return true;
}

bool append_to_file(const std::string& path, std::string_view text) {
  // O_NONBLOCK, or a FIFO with no reader would hang the program.
  const int descriptor =
      open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NOCTTY | O_NONBLOCK, 0666);
  if (descriptor < 0) return false;
  const bool written = write_whole(descriptor, text);
  const SavedErrno saved_errno;
  close(descriptor);
  return written;
}

}  // namespace gpuguard
