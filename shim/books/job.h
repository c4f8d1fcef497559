// This process's part in its job.
#pragma once

#include <optional>
#include <span>

#include "policy/job.h"
#include "policy/ledger/reader.h"
#include "shim/books/card.h"

namespace gpuguard {

// Before main, so that every child inherits it.
void mark_process_tree(std::span<char* const> arguments);

JobName own_job(const Settings& settings);

// Before the card is published.
void join_job(Card& card);
void leave_job();

// Takes back what dead processes held.
void sweep_job(Card& card);
void follow_job_limit(Card& card);
void report_ledger_problem(Card& card);
void count_refusal(Card& card, Bytes size);

bool is_site_limit_binding(const Card& card);

// "pid 4122 (python) 1.5 GiB, ...", or "" if this process is alone.
std::string other_holders(const ledger::Share* share);

// For a process that has not joined, because it never started CUDA.
std::optional<ledger::Account> account_of_job(const CardName& card, Bytes limit);

}  // namespace gpuguard
