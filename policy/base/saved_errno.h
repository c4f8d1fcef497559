#pragma once

#include <cerrno>

namespace gpuguard {

// Gives errno back the value that it had.
class SavedErrno {
 public:
  SavedErrno() = default;
  SavedErrno(const SavedErrno&) = delete;
  SavedErrno& operator=(const SavedErrno&) = delete;
  ~SavedErrno() { errno_ = value_; }

 private:
  int& errno_ = errno;
  int value_ = errno_;
};

}  // namespace gpuguard
