// Keeps a chain's ceiling in step with the site file.
#pragma once

#include <functional>

#include "policy/accounts/chain.h"

namespace gpuguard {

struct MachinesCards {
  std::vector<CardName> names;  // with NVML's index for an ordinal
  Bytes memory = 0;             // of all of them
};

class SiteWatch {
 public:
  // `find_cards` is called only for a ceiling that needs them. The chain must outlive this.
  SiteWatch(Chain& chain, std::function<MachinesCards()> find_cards)
      : chain_(chain), find_cards_(std::move(find_cards)) {}

  // These two return warnings. They may ask the system's databases, so the caller must hold no lock.
  std::vector<std::string> fit_to_machine() {
    return chain_.ceiling() != nullptr ? install(*chain_.ceiling()) : std::vector<std::string>{};
  }
  std::vector<std::string> follow_edits(const ledger::Ledger* ledger);

 private:
  std::vector<std::string> install(const Ceiling& ceiling);

  Chain& chain_;
  const std::function<MachinesCards()> find_cards_;
  std::atomic<std::uint64_t> version_ = 0;  // of the file as it was last read here
  std::atomic<bool> is_busy_ = false;
};

}  // namespace gpuguard
