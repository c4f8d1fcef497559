// What NVML should show of a card. It never starts CUDA.
#pragma once

#include <nvml.h>

#include <optional>

#include "shim/tracking/admission.h"

namespace gpuguard {

class NvmlView {
 public:
  NvmlView(Tracking& tracking, const Settings& settings, const Chain& chain);

  // Nothing if no policy applies to the card.
  std::optional<MemoryFigures> shown(nvmlDevice_t device, MemoryFigures real, Outbox& events);

 private:
  Card* card_behind(nvmlDevice_t device);
  std::optional<MemoryFigures> shown_without_cuda(nvmlDevice_t device, MemoryFigures real, Outbox& events);

  Tracking& tracking_;
  const Settings& settings_;
  const bool sees_real_card_;
  UnderLock<FlatMap<nvmlDevice_t, Card*>> known_;
};

}  // namespace gpuguard
