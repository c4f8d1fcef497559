// How large a context is. Only the card can tell, and only afterwards, so each measurement is kept in the
// ledger for the next process to reserve. An estimate may hold a neighbour's allocation, and so serves only
// its own job.
#pragma once

#include <optional>
#include <vector>

#include "shim/tracking/trackers.h"

namespace gpuguard {

// What the last context on this card took, if one has been measured.
std::optional<Bytes> learnt_context_size(Trackers& trackers, Card& card);
Bytes guessed_context_size(const Card& card);

// Made just before the driver creates a context, to see what changes on the card.
class ContextGauge {
 public:
  ContextGauge(Trackers& trackers, Card& card, Bytes reserved);
  // For a context that already exists.
  ContextGauge(Trackers& trackers, Card& card) : trackers_(trackers), card_(card) {}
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

  void publish(const ledger::ContextStart& start);

  Trackers& trackers_;
  Card& card_;
  std::vector<ProcessUse> processes_before_;
  ledger::ContextStart start_{};
};

}  // namespace gpuguard
