// What the site lets one person hold: on each card, and over all of them.
#pragma once

#include "policy/settings/limit.h"

namespace gpuguard {

// A figure, with the line of the site file that gives it. The line is 0 if none does.
struct Allowed {
  Bytes size = kUnlimited;
  std::size_t line = 0;
};

// The first rank that has a value for a card decides, and within a rank the most generous value does.
enum class Rank { person, group, everyone };

class Ceiling {
 public:
  void add_limit(Rank rank, const Limit& limit, std::size_t line) {
    limits_.push_back({rank, limit.by_nvml_index(), line});
  }
  // An amount of nothing means no total.
  void add_total(Rank rank, std::optional<Amount> total, std::size_t line) {
    totals_.push_back({rank, total, line});
  }

  [[nodiscard]] Allowed on_card(const CardName& card, Bytes total) const;
  [[nodiscard]] Allowed over_all_cards() const;

  [[nodiscard]] bool is_set() const { return !limits_.empty() || !totals_.empty(); }
  [[nodiscard]] bool names_cards() const;
  // Whether it cannot be worked out without the machine's cards.
  [[nodiscard]] bool needs_machine() const;

  // The same ceiling on a machine with these cards and this much on all of them. See Limit for `strays`.
  [[nodiscard]] Ceiling on_machine(std::span<const CardName> cards, Bytes memory,
                                   std::vector<std::string>& strays) const;

 private:
  template <class Value>
  struct Rule {
    Rank rank;
    Value value;
    std::size_t line;
  };

  std::vector<Rule<Limit>> limits_;
  std::vector<Rule<std::optional<Amount>>> totals_;
  Bytes machines_memory_ = 0;
};

}  // namespace gpuguard
