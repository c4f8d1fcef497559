// The cards that a command would be able to use, found without starting CUDA in this process.
#pragma once

#include <filesystem>

#include "diagnosis/nvml/reader.h"

namespace gpuguard::cli {

// The machine's cards as NVML shows them, with the ordinals that they have if they are all of one model.
class MachineCards {
 public:
  // `folder` has the driver's libraries, or is empty for the system's.
  explicit MachineCards(const std::filesystem::path& folder);
  MachineCards(const MachineCards&) = delete;
  MachineCards& operator=(const MachineCards&) = delete;

  // Those that CUDA_VISIBLE_DEVICES hides have no ordinal.
  [[nodiscard]] const std::vector<queue::Gauge>& gauges() const { return gauges_; }

  [[nodiscard]] const NvmlReader& nvml() const { return nvml_; }

 protected:
  NvmlCalls calls_;
  NvmlReader nvml_{calls_};
  std::vector<queue::Gauge> gauges_ = nvml_.gauges();
};

// The same with their true ordinals, and in that order. The hidden ones come last.
class VisibleCards : public MachineCards {
 public:
  // Throws Failure if there is no card.
  explicit VisibleCards(const std::filesystem::path& folder);

  // Hides the other cards from the command.
  void show_only(std::span<const ledger::Key> cards) const;

 private:
  [[nodiscard]] bool is_order_known() const;
  void number_as_driver_does(const std::filesystem::path& folder);

  bool has_plain_indices_;  // CUDA, in the order of the bus, numbers the cards as NVML does.
};

}  // namespace gpuguard::cli
