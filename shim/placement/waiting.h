// The library's part in the queue. Before a process's first context on a card, it joins its job's claim
// there. Under GPUGUARD_WAIT, it waits for one if there is none.
#pragma once

#include <chrono>

#include "policy/queue/waiter.h"
#include "shim/tracking/trackers.h"

namespace gpuguard {

class Waiting {
 public:
  Waiting(Trackers& trackers, const Settings& settings) : trackers_(trackers), settings_(settings) {}

  // Returns false if the wait ends with no room. The caller must hold no lock.
  bool wait_for_room(Card& card, Outbox& events);

 private:
  const queue::Board* own_board(bool may_make);
  [[nodiscard]] const Account& claiming_job() const;
  [[nodiscard]] const Account* job_with_claim(const Card& card, const queue::Board& board) const;
  bool is_job_on_card(Card& card, const Account& job);
  std::vector<queue::Gauge> gauges();
  bool queue_for(Card& card, Outbox& events);
  void join_claim(Card& card);

  Trackers& trackers_;
  const Settings& settings_;
  OwnedLazy<queue::Board> board_;
  UnderLock<PerCard<bool>> has_entered_;
  std::atomic<std::uint64_t> interrupted_ns_ = 0;
};

}  // namespace gpuguard
