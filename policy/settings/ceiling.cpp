#include "policy/settings/ceiling.h"

#include <algorithm>

namespace gpuguard {
namespace {

// `size_by` gives nothing for a rule that says nothing here.
Allowed decide(const auto& rules, auto size_by) {
  Allowed best;
  std::optional<Rank> rank;
  for (const auto& rule : rules) {
    const std::optional<Bytes> size = size_by(rule.value);
    if (!size || (rank && (rule.rank > rank || (rule.rank == rank && size <= best.size)))) continue;
    rank = rule.rank;
    best = {*size, rule.line};
  }
  return best;
}

}  // namespace

Allowed Ceiling::on_card(const CardName& card, Bytes total) const {
  return decide(limits_, [&](const Limit& limit) {
    const Bytes size = limit.for_card(card, total);
    return size != kUnlimited ? std::optional(size) : std::nullopt;
  });
}

Allowed Ceiling::over_all_cards() const {
  return decide(totals_, [&](const std::optional<Amount>& total) {
    if (!total) return kUnlimited;
    return total->size().value_or(machines_memory_ != 0 ? total->of(machines_memory_) : kUnlimited);
  });
}

bool Ceiling::names_cards() const {
  return std::ranges::any_of(limits_, &Limit::names_cards, &Rule<Limit>::value);
}

bool Ceiling::needs_machine() const {
  return names_cards() ||
         std::ranges::any_of(totals_, [](const auto& rule) { return rule.value && !rule.value->size(); });
}

// Only at the top can a mistyped card lift a limit. In a section it leaves the card to the next rank.
Ceiling Ceiling::on_machine(std::span<const CardName> cards, Bytes memory,
                            std::vector<std::string>& strays) const {
  Ceiling checked = *this;
  checked.machines_memory_ = memory;
  for (Rule<Limit>& rule : checked.limits_) {
    if (rule.rank == Rank::everyone) rule.value = rule.value.on_machine(cards, strays);
  }
  return checked;
}

}  // namespace gpuguard
