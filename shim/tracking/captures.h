// The streams that are being captured into a graph. Our own calls must not break a capture.
#pragma once

#include <cuda.h>
#include <pthread.h>

#include <map>

#include "shim/tracking/card.h"

namespace gpuguard {

class Captures {
 public:
  [[nodiscard]] bool is_any_open() const { return is_any_open_; }

  // `context` is the one whose end would end the capture.
  void set(CUstream stream, bool is_open, const Owner* context, const Locked& locked) {
    // Each thread has its own per-thread stream, under one handle.
    const Key key(stream, stream == CU_STREAM_PER_THREAD ? pthread_self() : pthread_t{});
    if (is_open) open_[locked][key] = context;
    if (!is_open) open_[locked].erase(key);
    is_any_open_ = !open_[locked].empty();
  }

  void forget_those_of(const Owner& context, const Locked& locked) {
    std::erase_if(open_[locked], [&](const auto& capture) { return capture.second == &context; });
    is_any_open_ = !open_[locked].empty();
  }

 private:
  using Key = std::pair<CUstream, pthread_t>;

  UnderLock<std::map<Key, const Owner*>> open_;
  std::atomic<bool> is_any_open_ = false;
};

}  // namespace gpuguard
