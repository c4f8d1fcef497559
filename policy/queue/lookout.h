// Decides when a waiter must look at the queue again. Of one user's waiters for the same cards, only the
// first watches for room. It wakes each of the others when its turn comes, so a long queue costs little more
// than a short one. No user depends on another for this.
#pragma once

#include "policy/queue/scene.h"
#include "policy/queue/sleep.h"

namespace gpuguard::queue {

class Lookout {
 public:
  // All of these must outlive it.
  Lookout(const Board& board, const Boards& boards, Survey& survey)
      : board_(board), boards_(boards), survey_(survey) {}

  // The lease of a waiter that is about to sleep this long.
  static std::uint64_t lease_for(std::uint64_t sleep_ns);

  // Before each look, so that what happens during it is not slept through.
  void begin_look(RowId ticket);
  // After it: finds who watches and who draws on the terminal, and wakes those who have something to do.
  void share_out_duties(const Scene& scene);
  // Until it is time for another look. False if a signal has asked the program to end.
  bool sleep(const Scene& scene, std::uint64_t deadline_ns);
  // As the waiter leaves.
  void hand_over(const Scene& scene) const;

  [[nodiscard]] bool is_watcher() const { return is_watcher_; }
  [[nodiscard]] bool draws() const { return draws_; }

 private:
  [[nodiscard]] Watch& watch() const { return board_->watches[group_ % board_->watches.size()]; }
  [[nodiscard]] bool is_watched() const;
  void wake(const Waiting* job) const;
  void watch_for_room(const Scene& scene, std::uint64_t deadline_ns);
  void doze(RowId ticket, std::uint64_t deadline_ns);

  const Board& board_;
  const Boards& boards_;
  Survey& survey_;
  Sleeper sleeper_;
  Key group_ = 0;
  bool is_watcher_ = false;
  bool draws_ = false;
  std::uint32_t wakes_seen_ = 0;
  std::uint64_t changes_seen_ = 0;
  std::vector<int> pids_seen_;
  std::uint64_t unsettled_until_ns_ = 0;
};

}  // namespace gpuguard::queue
