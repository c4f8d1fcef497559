#include "shim/reporting/trace.h"

#include <fmt/format.h>
#include <unistd.h>

#include <chrono>

#include "policy/base/uncancellable.h"
#include "policy/memory/trace_format.h"
#include "shim/cuda/error_names.h"
#include "shim/system/output.h"
#include "shim/system/signals.h"

namespace gpuguard {
namespace {

constexpr std::size_t kMostFrames = 128;
constexpr std::uint64_t kExactInJson = (std::uint64_t{1} << 53) - 1;

std::uint64_t now_us() {
  return std::chrono::duration_cast<std::chrono::microseconds>(
             std::chrono::system_clock::now().time_since_epoch())
      .count();
}

std::uint64_t mixed(std::uint64_t hash, std::uint64_t word) { return AddressHash{}(hash * 31 + word); }

// Not the pid, which comes back after exec, on another host and in a later run.
std::uint64_t new_process_id() {
  return mixed(mixed(std::hash<std::string>{}(host_name()), getpid()), now_us()) & kExactInJson;
}

// Null for an event that has no line in the trace.
const CardFacts* card_changed_by(const Event& event) {
  if (const auto* refused = std::get_if<Refused>(&event)) return refused->card;
  const auto* change = std::get_if<MemoryChanged>(&event);
  return change != nullptr ? change->card : nullptr;
}

void add_line(auto& lines, const JsonMembers& members) {
  for (const std::string_view part : {std::string_view("{"), members.text(), std::string_view("}\n")})
    lines.append(part);
}

// Neither a cancellation nor a signal handler that calls exit may find one of the trace's locks held.
void undisturbed(auto work) noexcept {
  const Uncancellable uncancellable;
  const SignalsDeferred signals;
  try {
    work();
  } catch (const std::exception&) {  // Out of host memory: the lines are lost.
  }
}

}  // namespace

Trace::Trace(std::string path, const Account& job, Trackers& trackers, Log& log)
    : trackers_(trackers),
      log_(log),
      process_(new_process_id()),
      file_(std::move(path), line_of("start", {{"format", std::string(kTraceFormat)},
                                               {"version", std::int64_t{kTraceVersion}},
                                               {"pid", std::int64_t{getpid()}},
                                               {"host", host_name()},
                                               {"name", program_invocation_short_name},
                                               {"job", job.label},
                                               {"job_key", job.id}})) {}

JsonMembers Trace::begin_line(const char* event) const {
  JsonMembers members;
  members.add("event", Word{event}).add("process", process_).add("time", now_us());
  return members;
}

std::string Trace::line_of(const char* event, const Fields& fields) const {
  std::string line;
  add_line(line, begin_line(event).add(fields));
  return line;
}

void Trace::append(const std::string& lines) {
  if (!lines.empty()) file_.append(lines);
  const std::string problem = file_.take_problem();
  if (!problem.empty()) log_.say(LogLevel::warn, "trace", problem);
}

// A stack is named and written when it is first seen. After that it costs a walk and a hash.
std::uint64_t Trace::stack_id() {
  std::array<void*, kMostFrames> return_room;
  std::array<PythonFrame, kMostFrames> python_room;
  const std::span returns(return_room.data(), capture_native(return_room));
  const std::span python(python_room.data(), capture_python(python_room));
  std::uint64_t hash = 0;
  for (void* address : returns) hash = mixed(hash, reinterpret_cast<std::uint64_t>(address));
  for (const PythonFrame& frame : python) hash = mixed(mixed(hash, frame.identity()), frame.instruction);

  if (const auto known = stacks_.lock(); known->ids.contains(hash)) return known->ids.at(hash);

  const Stack stack(returns, python);
  const auto native_frames = stack.native_frames();
  const auto python_frames = stack.python_frames();
  std::uint64_t id = 0;
  for (const auto* frames : {&native_frames, &python_frames}) {
    for (const std::string& frame : *frames) id = mixed(id, std::hash<std::string>{}(frame)) & kExactInJson;
  }
  const std::string line =
      line_of("stack", {{"stack", id}, {"native", native_frames}, {"python", python_frames}});
  const auto known = stacks_.lock();
  if (known->written.insert(id).second) file_.append(line);
  return known->ids[hash] = id;
}

// Brings `state` up to date, and returns whether there was anything to say. A process that is killed writes
// no last line, so its job's other processes say who is left.
bool Trace::update(Card& card, CardState& state, bool has_changes, std::string& lines) {
  CardState now{true};
  std::optional<std::vector<ledger::Holder>> members;
  {
    const Locked locked(trackers_.lock);
    now.used = card.budget(locked).used() - card.budget(locked).in_transit();
  }
  if (state.is_introduced && !has_changes && now.used == state.used) return false;
  trackers_.used_by_live_job(card);
  now.limit = card.limit();
  if (card.is_measured) {
    const Locked locked(trackers_.lock);
    const Account& job = trackers_.accounts.own_job();
    now.other_holders = card.share(locked).count_holders_in(job);
    if (!state.is_introduced || now.other_holders < state.other_holders)
      members = card.share(locked).holders_in(job);
  }
  const std::int64_t gpu = card.ordinal();
  // At once, so that no other thread's line about a card comes before the card's own.
  if (!state.is_introduced || now.limit != state.limit) {
    file_.append(line_of("gpu", {{"gpu", gpu},
                                 {"uuid", card.facts.name.uuid},
                                 {"total", card.facts.total},
                                 {"limit", now.limit == kUnlimited ? 0 : now.limit}}));
  }
  state = now;
  if (!members) return true;
  std::vector<std::string> pids{std::to_string(getpid())};
  for (const auto& holder : *members) pids.push_back(std::to_string(holder.pid));
  lines += line_of("members", {{"gpu", gpu}, {"pids", pids}});
  return true;
}

void Trace::write_changes(const Hook& hook, std::span<const Event> events) {
  const std::uint64_t stack = std::ranges::any_of(events, card_changed_by) ? stack_id() : 0;
  std::string lines;
  for (const auto states = cards_.lock(); Card * card : trackers_.cards.all()) {
    const int gpu = card->ordinal();
    CardState& state = (*states)[card];
    const bool has_changes = std::ranges::count(events, &card->facts, card_changed_by) > 0;
    if (!update(*card, state, has_changes, lines)) continue;
    if (!has_changes) add_line(lines, begin_line("usage").add("gpu", gpu).add("used", state.used));
    const auto begin_change = [&](const char* event, Bytes size) {
      JsonMembers members = begin_line(event);
      members.add("gpu", gpu).add("used", state.used).add("size", size).add("stack", stack);
      return members;
    };
    for (const Event& event : events) {
      if (card_changed_by(event) != &card->facts) continue;
      if (const auto* change = std::get_if<MemoryChanged>(&event)) {
        const Word kind{kKindIds[static_cast<std::size_t>(change->kind)]};
        add_line(lines, begin_change(change->is_free ? "free" : "alloc", change->size)
                            .add("kind", kind)
                            .add("id", change->serial));
      } else {
        add_line(lines,
                 begin_change("refused", std::get<Refused>(event).requested).add("call", Word{hook.base}));
      }
    }
  }
  append(lines);
}

void Trace::write(const Hook& hook, std::span<const Event> events) noexcept {
  undisturbed([&] { write_changes(hook, events); });
}

void Trace::write_failure(const CallEnded& call) noexcept {
  undisturbed([&] {
    append(line_of("failed", {{"call", call.hook.base},
                              {"code", std::int64_t{call.code}},
                              {"error", error_name(call.hook.api, call.real, call.code)},
                              {"stack", stack_id()}}));
  });
}

void Trace::finish() noexcept {
  fmt::memory_buffer line;  // A signal handler may have called exit from inside malloc.
  add_line(line, begin_line("exit"));
  const SignalsDeferred signals;
  try {
    file_.append({line.data(), line.size()});
  } catch (const std::exception&) {  // Out of host memory: the process reads as one that was killed.
  }
}

}  // namespace gpuguard
