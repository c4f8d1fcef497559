// The cards that a command would be able to use, found without starting CUDA in this process.
#pragma once

#include <filesystem>

#include "diagnosis/nvml/reader.h"

namespace gpuguard::cli {

class VisibleCards {
 public:
  // `folder` has the driver's libraries, or is empty for the system's. Throws Failure if there is no card.
  explicit VisibleCards(const std::filesystem::path& folder);

  // Every card of the machine. Those that CUDA_VISIBLE_DEVICES shows have an ordinal, and come first.
  [[nodiscard]] const std::vector<queue::Gauge>& gauges() const { return gauges_; }

  // Hides the other cards from the command.
  void show_only(std::span<const ledger::Key> cards) const;

 private:
  [[nodiscard]] bool is_order_known() const;
  void number_as_predicted();
  void number_as_driver_does(const std::filesystem::path& folder);

  NvmlCalls calls_;
  NvmlReader nvml_{calls_};
  std::vector<queue::Gauge> gauges_ = nvml_.gauges();
  bool has_plain_indices_;  // CUDA, in the order of the bus, numbers the cards as NVML does.
};

}  // namespace gpuguard::cli
