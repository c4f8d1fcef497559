// The card as the program is shown it.
#pragma once

#include <algorithm>

#include "policy/settings/settings.h"

namespace gpuguard {

struct MemoryFigures {
  Bytes free = 0;
  Bytes total = 0;
};

struct View {
  Bytes limit = kUnlimited;
  Bytes headroom = 0;

  static View of(const Settings& settings, Bytes limit, Bytes total);

  [[nodiscard]] bool is_limited() const { return limit != kUnlimited; }
  [[nodiscard]] bool changes_figures() const { return is_limited() || headroom != 0; }

  [[nodiscard]] MemoryFigures shown(MemoryFigures real, Bytes used) const {
    const Bytes budget = std::min(real.total, limit);
    return {minus(std::min(real.free, minus(budget, used)), headroom), minus(budget, headroom)};
  }
};

}  // namespace gpuguard
