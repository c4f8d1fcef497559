#include "shim/placement/waiting.h"

#include <fmt/format.h>

#include <random>
#include <thread>

#include "policy/base/files.h"

namespace gpuguard {
namespace {

using Clock = std::chrono::steady_clock;

// Even an idle card has a little in use, so a limit of all of it would never be free.
constexpr Bytes kAlwaysInUse = 256 * kMiB;

Bytes needed_by(const Card& card) { return std::min(card.limit(), minus(card.facts.total, kAlwaysInUse)); }

}  // namespace

// With no context, CUDA cannot tell.
std::optional<Bytes> Waiting::free_on(const Card& card) {
  if (!card.facts.is_integrated) return trackers_.cuda.free_memory(card.facts.name.uuid);
  // This counts the cache that the kernel would give up.
  const auto available = value_after(read_file("/proc/meminfo").value_or(""), "MemAvailable:");
  return available ? std::optional(leading_number(*available) * kKiB) : std::nullopt;
}

// The jobs on this card that have waited, and were let in or are about to be.
std::vector<ledger::Usage> Waiting::admitted_jobs(const Card& card) const {
  auto jobs = read_usage(*trackers_.accounts.ledger(), trackers_.accounts.own_job().state_folder);
  std::erase_if(jobs, [&](const ledger::Usage& job) {
    return job.admission == ledger::Admission::none || job.uuid != card.facts.name.uuid;
  });
  return jobs;
}

// What they have yet to take. A job around this one was promised its memory for this one too.
Bytes Waiting::promised_to_others(const Card& card) const {
  Bytes promised = 0;
  for (const ledger::Usage& job : admitted_jobs(card)) {
    if (std::ranges::count(trackers_.accounts.chain().accounts(), job.account, &Account::key) == 0)
      promised = plus(promised, minus(job.promised, job.used));
  }
  return promised;
}

void Waiting::set_admission(Card& card, ledger::Admission admission) {
  const Locked locked(trackers_.lock);
  card.share(locked).set_admission(admission);
}

// A job's later processes do not wait for its first.
bool Waiting::follow_own_job_in(Card& card) {
  const auto is_own = [&](const ledger::Usage& job) {
    return job.account == trackers_.accounts.own_job().key && job.admission == ledger::Admission::granted;
  };
  if (std::ranges::any_of(admitted_jobs(card), is_own)) {
    set_admission(card, ledger::Admission::granted);
    return true;
  }
  const Locked locked(trackers_.lock);
  return card.budget(locked).used() != 0 ||
         card.share(locked).count_holders_in(trackers_.accounts.own_job()) != 0;
}

// Claim first and look again, so that of two jobs that saw the same free memory at least one backs off.
bool Waiting::try_enter(Card& card) {
  const auto fits = [&] {
    const Bytes promised = promised_to_others(card);
    return minus(free_on(card).value_or(0), promised) >= needed_by(card);
  };
  if (follow_own_job_in(card)) return true;
  if (!fits()) return false;
  set_admission(card, ledger::Admission::claimed);
  const bool has_won = fits();
  set_admission(card, has_won ? ledger::Admission::granted : ledger::Admission::none);
  return has_won;
}

bool Waiting::wait_for_room(Card& card, Outbox& events) {
  if (longest_.count() == 0 || !card.is_measured || trackers_.accounts.ledger() == nullptr ||
      !card.view().is_limited() || has_waited_[Locked(trackers_.lock)][card])
    return true;
  if (!free_on(card)) {
    events.add(Notice{LogLevel::warn, "wait",
                      "GPUGUARD_WAIT needs NVML to see the card's free memory, so this job does not wait",
                      ""});
    return true;
  }
  const auto deadline = Clock::now() + longest_;
  std::minstd_rand random(Clock::now().time_since_epoch().count());
  for (bool has_said = false; !try_enter(card); has_said = true) {
    if (Clock::now() >= deadline) {
      events.add(WaitExpired{needed_by(card)});
      return false;
    }
    if (!has_said) {
      events.add(Notice{
          LogLevel::warn, "wait",
          fmt::format(
              "waiting up to {:g} s for {} on {}, which has {} free and {} of that promised to other jobs",
              std::chrono::duration<double>(longest_).count(), format_bytes(needed_by(card)),
              card.facts.label(), format_bytes(free_on(card).value_or(0)),
              format_bytes(promised_to_others(card))),
          card.facts.label()});
      events.deliver();
    }
    // At random, so that jobs which collided do not collide again.
    std::this_thread::sleep_for(
        std::min<Clock::duration>(std::chrono::milliseconds(100 + random() % 300), deadline - Clock::now()));
  }
  has_waited_[Locked(trackers_.lock)][card] = true;
  return true;
}

}  // namespace gpuguard
