// One process's stay in the queue, from its ticket to its job's claim.
#pragma once

#include <chrono>

#include "policy/queue/applicant.h"
#include "policy/queue/lookout.h"
#include "policy/queue/status.h"

namespace gpuguard::queue {

struct Wish {
  std::vector<Key> cards;  // at most kMostCards, each with a gauge
  std::size_t count;       // of those, to be had at once
  std::chrono::milliseconds longest;
  std::uint64_t since_ns;
};

enum class Ending { admitted, no_room, interrupted, deadlocked };

class Waiter {
 public:
  // All of these must outlive it.
  Waiter(const Board& board, Applicant& applicant, Survey& survey, Status& status, Wish wish);
  Waiter(const Waiter&) = delete;
  Waiter& operator=(const Waiter&) = delete;
  ~Waiter();

  // Throws std::runtime_error if the board is full.
  Ending wait();

  // Those that were claimed, in the order of the wish.
  [[nodiscard]] const std::vector<Key>& cards() const { return claimed_; }
  // As they were last seen.
  [[nodiscard]] const Scene& scene() const { return scene_; }

 private:
  [[nodiscard]] std::vector<Claimed> own_users_claims(const Picture& picture) const;
  [[nodiscard]] bool is_self(const Waiting& job) const {
    return job.user.board == board_.user().board && job.row == row_;
  }
  Waiting write_ticket(const Picture& picture);
  void look();
  void note_what_lasts();
  Bytes held_outside_the_queue();

  std::optional<Ending> take_turn();
  bool try_claim();
  bool yield();
  [[nodiscard]] bool is_kept_out_by_outsiders() const;

  const Board& board_;
  Applicant& applicant_;
  Survey& survey_;
  Status& status_;
  Wish wish_;
  Boards boards_;
  Lookout lookout_{board_, boards_, survey_};
  std::optional<RowId> row_;
  Request request_{};
  Scene scene_;
  std::vector<Key> claimed_;
  std::map<Key, std::uint64_t> crowded_since_ns_;
  std::uint64_t earmarking_since_ns_ = 0;
  std::uint64_t earmarked_ns_ = 0;
};

}  // namespace gpuguard::queue
