#include "shim/books/waiting.h"

#include <fmt/format.h>
#include <unistd.h>

#include <random>
#include <thread>

#include "policy/accounts/usage.h"
#include "policy/files.h"
#include "shim/books/accounts.h"
#include "shim/books/cards.h"
#include "shim/log/calls.h"

namespace gpuguard {
namespace {

using ledger::Admission;
using Clock = std::chrono::steady_clock;

// Even an idle card has a little in use, so a limit of all of it would never be free.
constexpr Bytes kAlwaysInUse = 256 * kMiB;

// With no context, CUDA cannot tell.
std::optional<Bytes> free_on(const Card& card) {
  if (!card.facts.is_integrated) return books().nvml.get().free_memory(card.facts.name.uuid);
  // This counts the cache that the kernel would give up.
  const auto available = value_after(read_file("/proc/meminfo").value_or(""), "MemAvailable:");
  return available ? std::optional(leading_number(*available) * kKiB) : std::nullopt;
}

// The jobs on this card that have waited, and were let in or are about to be.
std::vector<ledger::Usage> admitted_jobs(const Card& card) {
  auto jobs = read_usage(*accounts().ledger, own_job().state_folder);
  std::erase_if(jobs, [&](const ledger::Usage& job) {
    return job.admission == Admission::none || job.uuid != card.facts.name.uuid;
  });
  return jobs;
}

// What they have yet to take. A job around this one was promised its memory for this one too.
Bytes promised_to_others(const Card& card) {
  Bytes promised = 0;
  for (const ledger::Usage& job : admitted_jobs(card)) {
    if (std::ranges::count(accounts().chain.accounts(), job.account, &Account::key) == 0)
      promised = plus(promised, minus(job.limit, job.used));
  }
  return promised;
}

void set_admission(Card& card, Admission admission) {
  const Locked locked(books().lock);
  card.share->set_admission(admission);
}

// A job's later processes do not wait for its first.
bool follow_own_job_in(Card& card) {
  const auto is_own = [](const ledger::Usage& job) {
    return job.account == own_job().key && job.admission == Admission::granted;
  };
  if (std::ranges::any_of(admitted_jobs(card), is_own)) {
    set_admission(card, Admission::granted);
    return true;
  }
  const Locked locked(books().lock);
  return card.budget.used() != 0 || card.share->count_holders_in(own_job()) != 0;
}

Bytes needed_by(const Card& card) {
  return std::min(card.budget.limit(), minus(card.facts.total, kAlwaysInUse));
}

// Claim first and look again, so that of two jobs that saw the same free memory at least one backs off.
bool try_enter(Card& card) {
  const auto fits = [&] {
    const Bytes promised = promised_to_others(card);
    return minus(free_on(card).value_or(0), promised) >= needed_by(card);
  };
  if (follow_own_job_in(card)) return true;
  if (!fits()) return false;
  set_admission(card, Admission::claimed);
  const bool has_won = fits();
  set_admission(card, has_won ? Admission::granted : Admission::none);
  return has_won;
}

}  // namespace

bool wait_for_room(Card& card) {
  const auto wait = session().settings.wait;
  if (wait.count() == 0 || !card.share || !accounts().ledger || !card.view().is_limited() || card.has_waited)
    return true;
  Log& log = session().log;
  if (!free_on(card)) {
    log.say_once(LogLevel::warn, "wait", "",
                 "GPUGUARD_WAIT needs NVML to see the card's free memory, so this job does not wait");
    return true;
  }
  const auto deadline = Clock::now() + wait;
  std::minstd_rand random(Clock::now().time_since_epoch().count());
  while (!try_enter(card)) {
    if (Clock::now() >= deadline) {
      own_refusal.awaited = needed_by(card);
      return false;
    }
    log.say_once(
        LogLevel::warn, "wait", label(card),
        fmt::format(
            "waiting up to {:g} s for {} on {}, which has {} free and {} of that promised to other jobs",
            std::chrono::duration<double>(wait).count(), format_bytes(needed_by(card)), label(card),
            format_bytes(free_on(card).value_or(0)), format_bytes(promised_to_others(card))));
    // At random, so that jobs which collided do not collide again.
    std::this_thread::sleep_for(
        std::min<Clock::duration>(std::chrono::milliseconds(100 + random() % 300), deadline - Clock::now()));
  }
  card.has_waited = true;
  return true;
}

}  // namespace gpuguard
