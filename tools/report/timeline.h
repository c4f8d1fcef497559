#pragma once

#include <algorithm>
#include <vector>

#include "policy/base/bytes.h"

namespace gpuguard::report {

// A value over time in a bounded number of steps, which widen as it grows. It never loses a peak.
class Timeline {
 public:
  struct Step {
    std::uint64_t time;
    Bytes highest;
    Bytes last;
  };

  void add(std::uint64_t time, Bytes value) {
    append({time, value, value});
    while (steps_.size() > kMostSteps) {
      width_ *= 2;
      for (const Step& step : std::exchange(steps_, {})) append(step);
    }
  }

  [[nodiscard]] const std::vector<Step>& steps() const { return steps_; }

 private:
  static constexpr std::size_t kMostSteps = 600;

  void append(const Step& step) {
    if (steps_.empty() || step.time / width_ > steps_.back().time / width_) return steps_.push_back(step);
    steps_.back().highest = std::max(steps_.back().highest, step.highest);
    steps_.back().last = step.last;
  }

  std::vector<Step> steps_;
  std::uint64_t width_ = 1;
};

}  // namespace gpuguard::report
