// This process's part in its user's ledger.
#pragma once

#include <optional>

#include "shim/books/card.h"

namespace gpuguard {

// The chain as the ledger completes it. It is built when a card's memory first has to be counted.
struct Accounts {
  Accounts();

  Chain chain;
  std::optional<ledger::Ledger> ledger;                       // Nothing if it cannot be had.
  std::vector<std::pair<const char*, std::string>> warnings;  // by the name of their event
};

Accounts& accounts();
inline const Account& own_job() { return accounts().chain.innermost_job(); }

// Whether this process counts memory at all.
bool keeps_accounts();

std::unique_ptr<ledger::Share> share_on(const CardName& card, Bytes total);

// Once CUDA has started: keeps this process's jobs alive for as long as it or their roots live.
void record_membership();

// Takes back what dead processes held.
void sweep_job(Card& card);
// Waits a moment for processes that are about to give memory back. Returns whether there were any.
bool await_room_in_doubt(Card& card, std::int64_t deadline_ms);

void follow_job_limit(Card& card);
void count_refusal(Card& card, Bytes size);

}  // namespace gpuguard
