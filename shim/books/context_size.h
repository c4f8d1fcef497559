// How large a context is. Only the card can tell, and only afterwards, so each measurement is kept in the
// ledger for the next process to reserve.
#pragma once

#include <optional>
#include <vector>

#include "shim/books/card.h"

namespace gpuguard {

// What the last context on this card took, if one has been measured.
std::optional<Bytes> learnt_context_size(const Card& card);
Bytes guessed_context_size(const Card& card);

// Made just before the driver creates a context, to see what changes on the card.
class ContextGauge {
 public:
  ContextGauge(Card& card, Bytes reserved);
  // For a context that already exists.
  explicit ContextGauge(Card& card) : card_(card) {}
  ContextGauge(const ContextGauge&) = delete;
  ContextGauge& operator=(const ContextGauge&) = delete;
  ~ContextGauge();

  // With the new context current, and not yet charged.
  Bytes read();

 private:
  [[nodiscard]] std::optional<Bytes> free_now() const;
  [[nodiscard]] std::vector<ledger::ContextStart> overlapping() const;
  std::optional<Range> listed_size();
  [[nodiscard]] Bytes estimate(const std::vector<ledger::ContextStart>& others) const;
  [[nodiscard]] Bytes estimate_among(std::vector<ledger::ContextStart> others) const;

  Card& card_;
  std::vector<ProcessUse> processes_before_;
  ledger::ContextStart start_{};
};

}  // namespace gpuguard
