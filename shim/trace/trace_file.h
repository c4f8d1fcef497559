#pragma once

#include <sys/types.h>

#include <atomic>
#include <mutex>
#include <string>

namespace gpuguard {

// Appends whole lines with one write, so that processes can share a path and a SIGKILL loses nothing.
class TraceFile {
 public:
  // `header` goes before the first lines.
  TraceFile(std::string path, std::string header) : path_(std::move(path)), header_(std::move(header)) {}

  // After a failure the trace stops.
  void append(std::string_view lines);
  // What stopped it, once.
  std::string take_problem();

 private:
  [[nodiscard]] bool is_still_open() const;
  bool open_again();
  [[nodiscard]] bool write(std::string_view text) const;

  const std::string path_;
  std::mutex mutex_;
  std::string header_;
  std::string problem_;
  int descriptor_ = -1;
  dev_t device_ = 0;
  ino_t inode_ = 0;
  bool may_signal_ = true;
  std::atomic<bool> has_stopped_ = false;
};

}  // namespace gpuguard
