// GPUGUARD_WAIT: holds a job's first context until the card has its limit free.
#pragma once

#include <chrono>

#include "policy/accounts/usage.h"
#include "shim/tracking/trackers.h"

namespace gpuguard {

class Waiting {
 public:
  Waiting(Trackers& trackers, std::chrono::milliseconds longest) : trackers_(trackers), longest_(longest) {}

  // Returns false if the time runs out. The caller must hold no lock.
  bool wait_for_room(Card& card, Outbox& events);

 private:
  std::optional<Bytes> free_on(const Card& card);
  [[nodiscard]] std::vector<ledger::Usage> admitted_jobs(const Card& card) const;
  [[nodiscard]] Bytes promised_to_others(const Card& card) const;
  void set_admission(Card& card, ledger::Admission admission);
  bool follow_own_job_in(Card& card);
  bool try_enter(Card& card);

  Trackers& trackers_;
  const std::chrono::milliseconds longest_;
  UnderLock<PerCard<bool>> has_waited_;
};

}  // namespace gpuguard
