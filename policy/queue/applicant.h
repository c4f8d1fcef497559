// What one job needs of each card, and what its accounts let it claim. Only its own user's ledger knows that.
#pragma once

#include "policy/queue/gauge.h"

namespace gpuguard::queue {

class Applicant {
 public:
  // `job` is one of the chain's accounts. All of these must outlive it.
  Applicant(ledger::Ledger& ledger, const Chain& chain, const Account& job, std::function<void()> follow)
      : follow_site_file(std::move(follow)), ledger_(ledger), chain_(chain), job_(job) {}

  [[nodiscard]] Key key() const { return job_.key; }
  [[nodiscard]] Key state_folder() const { return job_.state_folder; }

  // `claims` are those of this user's board.
  [[nodiscard]] JobKeys keys_among(std::span<const Claimed> claims) const;
  Option option_on(const Gauge& card, std::span<const Claimed> claims);
  Bytes total_allowance(const Gauge& any_card, std::span<const Claimed> claims);
  Claim claim_on(const Gauge& card, std::span<const Claimed> claims);

  // Brings the chain's ceiling up to date.
  const std::function<void()> follow_site_file;

 private:
  ledger::Share& share_on(const Gauge& card);
  Bytes least_limit_on(const Gauge& card, bool counts_jobs, std::span<const Claimed> claims);
  [[nodiscard]] const Account* nearest_outer(auto is_wanted) const;
  Bytes allowance_of(const Account& account, const Gauge& card, std::span<const Claimed> claims);

  ledger::Ledger& ledger_;
  const Chain& chain_;
  const Account& job_;
  std::map<Key, ledger::Share> shares_;  // They are only asked for limits, and so write nothing.
};

// Has a job's claims last as long as this process's root too, since a named job can have several.
void extend_claims(const Board& board, const Account& job);

// Gives a resized job's claims its new limit. Throws std::runtime_error, and changes nothing, if that would
// take room that other jobs have claimed.
void resize_claims(const Board& board, Key state_folder, Key job, const Limit& limit);
// Has those of its processes that wait ask for its new limit.
void wake_waiters_of(const Board& board, Key job);

}  // namespace gpuguard::queue
