#include "shim/tracking/context_size.h"

#include <unistd.h>

#include <thread>

#include "policy/base/text.h"
#include "shim/system/environment.h"

namespace gpuguard {
namespace {

using ledger::ContextStart;

bool loads_eagerly() { return lower_case(environment_value("CUDA_MODULE_LOADING")) == "eager"; }

ledger::Key size_key(const Accounts& accounts, const Card& card) {
  return ledger::key_of(loads_eagerly() ? "eager" : "lazy",
                        ledger::key_of_card(card.facts.name) ^ accounts.own_job().state_folder);
}

bool is_under_way(const ContextStart& start) { return start.ended_ns < start.began_ns; }

}  // namespace

std::optional<Bytes> learnt_context_size(Trackers& trackers, Card& card) {
  const ledger::Ledger* ledger = trackers.accounts.ledger();
  if (ledger == nullptr) return std::nullopt;
  const ledger::Key kind = size_key(trackers.accounts, card);
  const auto measured = ledger->context_size(kind);
  return measured ? measured : card.share(Locked(trackers.lock)).peers_context_estimate(kind);
}

Bytes guessed_context_size(const Card& card) {
  return guess_context(card.facts.resident_threads, loads_eagerly());
}

ContextGauge::ContextGauge(Trackers& trackers, Card& card, Bytes reserved)
    : trackers_(trackers), card_(card) {
  if (!card.is_measured) return;
  const RelaxedCapture relaxed(trackers.cuda);
  const NvmlReader& nvml = trackers_.cuda.nvml();
  start_ = {.kind = size_key(trackers.accounts, card),
            .began_ns = boot_time_ns(),
            .ended_ns = 0,
            .free_before = 0,
            .reserved = reserved,
            .estimate = 0};
  processes_before_ = nvml.processes(card.facts.name.uuid).value_or(std::vector<ProcessUse>{});
  // The runtime makes the primary context current before it exists, and asking then leaves an error in the
  // driver's own log.
  const bool has_context = [&, handle = trackers.cuda.current_handle()] {
    const Locked locked(trackers.lock);
    return trackers.contexts.is_primary_live(card, locked) ||
           trackers.contexts.created(handle, locked) != nullptr;
  }();
  start_.free_before =
      (has_context ? free_now() : trackers.cuda.free_memory(card.facts.name.uuid)).value_or(0);
  publish(start_);
}

void ContextGauge::publish(const ContextStart& start) {
  card_.share(Locked(trackers_.lock)).set_context_start(start);
}

// A context that was never made took nothing from the card.
ContextGauge::~ContextGauge() {
  if (is_under_way(start_)) publish({});
}

std::optional<Bytes> ContextGauge::free_now() const {
  const auto figures = trackers_.cuda.real_figures(card_.ordinal());
  return figures ? figures->free : trackers_.cuda.free_memory(card_.facts.name.uuid);
}

// The contexts that this user's other processes were making at the same time.
std::vector<ContextStart> ContextGauge::overlapping() const {
  const Locked locked(trackers_.lock);
  return start_.began_ns != 0 ? card_.share(locked).contexts_started_with(start_)
                              : std::vector<ContextStart>{};
}

// What NVML shows beyond the charges. It is a range while several of its entries may be this process.
std::optional<Range> ContextGauge::listed_size() {
  const auto processes = trackers_.cuda.nvml().processes(card_.facts.name.uuid);
  if (!processes) return std::nullopt;
  const Locked locked(trackers_.lock);
  OwnEntry& entry = trackers_.implicit.own_entry(card_, locked);
  if (entry.is_lost()) entry.identify(processes_before_, *processes, static_cast<unsigned>(getpid()));
  const Range own = entry.narrow(*processes, 0);
  const Bytes known = card_.budget(locked).resident() + card_.budget(locked).held(Kind::implicit);
  if (entry.is_lost()) return std::nullopt;
  return Range{minus(own.least, known + minus(card_.budget(locked).in_transit(), start_.reserved)),
               minus(own.most, known)};
}

// Shares out what the card has lost among this context and the others, which must all be finished.
Bytes ContextGauge::estimate(const std::vector<ContextStart>& others) const {
  Bytes before = start_.free_before;
  Bytes reserved = start_.reserved;
  for (const ContextStart& other : others) {
    before = std::max(before, other.free_before);
    reserved += other.reserved;
  }
  const Bytes count = others.size() + 1;
  const auto after = free_now();
  const auto drop =
      after && before != 0 && before >= *after ? std::optional((before - *after) / count) : std::nullopt;
  const Locked locked(trackers_.lock);
  const Bytes in_use = after ? minus(card_.facts.total, *after) : kUnlimited;
  return estimate_context(drop, minus(in_use, minus(card_.budget(locked).used_by_job(), reserved)) / count,
                          card_.facts.total);
}

// The card's figure holds some part of each context that is being made. Unless the size is known already,
// they are therefore measured together, once the last is done.
Bytes ContextGauge::estimate_among(std::vector<ContextStart> others) const {
  const std::uint64_t deadline_ns = start_.ended_ns + kSecondNs + (start_.ended_ns - start_.began_ns);
  const Uncancellable uncancellable;
  while (std::ranges::any_of(others, is_under_way) && !learnt_context_size(trackers_, card_) &&
         boot_time_ns() < deadline_ns) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    others = overlapping();
  }
  const Bytes size = std::ranges::any_of(others, is_under_way)
                         ? std::min(estimate({}), guessed_context_size(card_))
                         : estimate(others);
  // Whoever measured first may be allocating by now.
  return learnt_context_size(trackers_, card_).value_or(size);
}

Bytes ContextGauge::read() {
  if (start_.began_ns != 0) {
    start_.ended_ns = boot_time_ns();
    publish(start_);
  }
  const auto listed = listed_size();
  const bool is_exact = listed && listed->least == listed->most;
  Bytes size = 0;
  if (is_exact) {
    size = listed->least;
  } else if (listed) {
    size = std::clamp(estimate({}), listed->least, listed->most);
  } else {
    size = estimate({});
    if (auto others = overlapping(); !others.empty()) size = estimate_among(std::move(others));
  }
  // One that was found later may have had code loaded into it.
  const ledger::Ledger* ledger = trackers_.accounts.ledger();
  if (ledger == nullptr || start_.began_ns == 0) return size;
  if (is_exact) ledger->learn_context_size(start_.kind, std::min(size, kLargestContext));
  start_.estimate = is_exact ? 0 : std::min(size, kLargestContext);
  publish(start_);
  return size;
}

}  // namespace gpuguard
