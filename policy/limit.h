// GPUGUARD_LIMIT: an amount for every card, for named cards, or both.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "policy/amount.h"

namespace gpuguard {

struct CardName {
  int ordinal = -1;  // -1 if this process cannot see the card
  std::string uuid;  // "GPU-3f2a...", or empty if the driver has none
  int index = -1;    // NVML's, or -1 if that is unknown
};

// Whether `prefix` starts `uuid`, whatever their case, dashes and GPU- or MIG- labels.
bool uuid_matches(std::string_view prefix, std::string_view uuid);

class Limit {
 public:
  // Throws BadValue.
  static Limit parse(std::string_view text);

  // kUnlimited if no entry covers the card. Of several entries that name it, the smallest holds.
  [[nodiscard]] Bytes for_card(const CardName& card, Bytes total) const;
  [[nodiscard]] bool is_set() const { return others_ || !named_.empty(); }

  // The same limit, with its numbers meaning NVML's indices, which a user cannot reorder.
  [[nodiscard]] Limit by_nvml_index() const;
  [[nodiscard]] bool needs_nvml_index() const { return uses_nvml_index_ && !named_.empty(); }

  // A warning for each entry that names none of these cards, or several.
  [[nodiscard]] std::vector<std::string> mismatches(std::span<const CardName> cards) const;

 private:
  struct Entry {
    std::string key;
    std::optional<int> ordinal;
    Amount amount;

    [[nodiscard]] bool names(const CardName& card) const {
      return ordinal ? *ordinal == card.ordinal : uuid_matches(key, card.uuid);
    }
  };

  void add(std::string_view entry);

  std::optional<Amount> others_;
  std::vector<Entry> named_;
  bool uses_nvml_index_ = false;
};

}  // namespace gpuguard
