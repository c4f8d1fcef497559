#include "policy/queue/applicant.h"

#include <fmt/format.h>

#include "policy/queue/rooms.h"
#include "policy/queue/sleep.h"

namespace gpuguard::queue {
namespace {

bool has_claim(const Account& account, std::span<const Claimed> claims) {
  return std::ranges::any_of(
      claims, [&](const Claimed& claim) { return claim.job.own == account.key && claim.confirmed != 0; });
}

}  // namespace

bool is_limited(const Account& account) {
  return std::ranges::any_of(account.limits, &Limit::is_set, &NumberedLimit::limit);
}

const Account* Applicant::nearest_outer(auto is_wanted) const {
  for (const Account* account = &job_; account != chain_.accounts().data();) {
    if (is_wanted(*--account)) return account;
  }
  return nullptr;
}

JobKeys Applicant::keys_among(std::span<const Claimed> claims) const {
  const auto key_of = [](const Account* account) { return account != nullptr ? account->key : 0; };
  return {
      job_.key,
      key_of(nearest_outer([&](const Account& one) { return is_limited(one) || has_claim(one, claims); })),
      key_of(nearest_outer([&](const Account& one) { return has_claim(one, claims); }))};
}

ledger::Share& Applicant::share_on(const Gauge& card) {
  return shares_.try_emplace(card.key, &ledger_, chain_, card.name, card.total).first->second;
}

Bytes Applicant::least_limit_on(const Gauge& card, bool counts_own) {
  Bytes least = card.total;
  for (const Account& account : chain_.accounts()) {
    if (account.is_persons || &account < &job_ || (&account == &job_ && counts_own))
      least = std::min(least, share_on(card).limit_of(account));
  }
  return least;
}

// Its limit, less what is held against it outside the claims that the plan counts against it.
Bytes Applicant::allowance_of(const Account& account, const Gauge& card, std::span<const Claimed> claims) {
  const Bytes limit = share_on(card).limit_of(account);
  if (account.is_persons && limit >= card.total) return kUnlimited;
  Bytes held = 0;
  const auto is_counted = [&](const ledger::Holding& holding) {
    return holding.card == card.key && holding.is_in(account.key) && !holding.is_in(job_.key);
  };
  ledger_->holdings.for_each(is_counted, [&](RowId, const ledger::Holding& holding) {
    const auto covers = [&](const Claimed& claim) {
      return claim.card == card.key && holding.is_in(claim.job.own) &&
             (account.is_persons || claim.job.outer == account.key);
    };
    if (std::ranges::none_of(claims, covers) && ledger_.life_of(holding) != ledger::Life::gone)
      held += holding.claim.bytes;
  });
  return minus(std::min(limit, card.total), held);
}

Option Applicant::option_on(const Gauge& card, std::span<const Claimed> claims) {
  Option option{card.key, std::max<Bytes>(least_limit_on(card, true), 1), kUnlimited, kUnlimited};
  const Key outer = keys_among(claims).outer;
  for (const Account& account : chain_.accounts()) {
    if (account.is_persons) option.persons_allowance = allowance_of(account, card, claims);
    if (account.key == outer) option.outer_allowance = allowance_of(account, card, claims);
  }
  return option;
}

Claim Applicant::claim_on(const Gauge& card, std::span<const Claimed> claims) {
  const ProcessId self = ledger::own_process_id();
  const ProcessId root{job_.job.root, self.pid_namespace, job_.job.since_ns};
  return {.state_folder = job_.state_folder,
          .job = keys_among(claims),
          .card = card.key,
          .bytes = least_limit_on(card, true),
          .root = ledger_.is_running(root) ? root : self,
          .claimer = self,
          .is_confirmed = 0,
          .beacon = ledger::kNoBeacon,
          .ordinal = chain_.name_in(job_, card.name).ordinal,
          .uuid = decltype(Claim::uuid)::of(card.name.uuid),
          .total = card.total,
          .most = least_limit_on(card, false)};
}

// Raise first and look second, as a waiter does.
void resize_claims(const Board& board, Key state_folder, Key job, const Limit& limit) {
  std::vector<std::pair<RowId, Claim>> before;
  board.tidy();
  board->claims.for_each([&](const Claim& claim) { return claim.job.own == job; },
                         [&](RowId row, const Claim& claim) { before.emplace_back(row, claim); });
  const auto set_each = [&](auto size_of) {
    for (const auto& [row, claim] : before) {
      if (board->claims.holds(row)) atomically(board->claims[row].bytes) = size_of(claim);
    }
    board.note_change();
  };
  const auto resized = [&](const Claim& claim) {
    return std::min(claim.most,
                    ledger::resized(claim.bytes, {limit}, {claim.ordinal, claim.uuid.text()}, claim.total));
  };
  if (before.empty()) return;
  set_each([&](const Claim& claim) { return std::max(claim.bytes, resized(claim)); });
  const Rooms rooms(Boards().read(state_folder).claims);
  for (const auto& [row, claim] : before) {
    const Bytes claimed = rooms.claimed_on(claim.card);
    if (resized(claim) <= claim.bytes || claimed <= claim.total) continue;
    set_each([](const Claim& one) { return one.bytes; });
    throw std::runtime_error(fmt::format(
        "other jobs of the queue have claimed the rest of {:.12}, so this one can have at most {} there",
        claim.uuid.text(), format_bytes(minus(resized(claim), claimed - claim.total))));
  }
  set_each(resized);
}

void wake_waiters_of(const Board& board, Key job) {
  const auto is_its = [&](const Ticket& ticket) { return ticket.request.job.own == job; };
  board->tickets.for_each(is_its, [&](RowId row, const Ticket&) { wake(board->tickets[row].wakes); });
  board.note_change();
}

}  // namespace gpuguard::queue
