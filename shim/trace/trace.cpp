#include "shim/trace/trace.h"

#include <fmt/compile.h>
#include <fmt/format.h>
#include <unistd.h>

#include <chrono>

#include "policy/trace_format.h"
#include "policy/uncancellable.h"
#include "shim/books/accounts.h"
#include "shim/interruption.h"
#include "shim/log/error_names.h"
#include "shim/log/output.h"
#include "shim/session.h"

namespace gpuguard {
namespace {

constexpr std::size_t kMostFrames = 128;
constexpr std::uint64_t kExactInJson = (std::uint64_t{1} << 53) - 1;

struct Change {
  const char* event;
  Card* card;
  Kind kind;
  std::uint64_t id;
  Bytes size;
};

// Never destroyed, since hooks still run while a thread ends. So it holds memory only while it holds changes.
[[gnu::tls_model("initial-exec")]] constinit thread_local std::vector<Change>* unwritten = nullptr;

void note(const Change& change) {
  if (unwritten == nullptr) unwritten = new std::vector<Change>;
  unwritten->push_back(change);
}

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

}  // namespace

Trace::Trace(std::string path, const Account& job)
    : process_(new_process_id()),
      file_(std::move(path), line_of("start", {{"format", std::string(kTraceFormat)},
                                               {"version", std::int64_t{kTraceVersion}},
                                               {"pid", std::int64_t{getpid()}},
                                               {"host", host_name()},
                                               {"name", program_invocation_short_name},
                                               {"job", job.label},
                                               {"job_key", job.id}})) {}

void Trace::allocated(Card& card, Kind kind, std::uint64_t key, Bytes size) {
  note({"alloc", &card, kind, ids_[key] = ++last_id_, size});
}

void Trace::freed(Card& card, Kind kind, std::uint64_t key, Bytes size) {
  const auto entry = ids_.find(key);
  if (entry == ids_.end()) return;
  note({"free", &card, kind, entry->second, size});
  ids_.erase(entry);
}

void Trace::refused(Card& card, Bytes size) { note({"refused", &card, Kind::linear, 0, size}); }

std::string Trace::line_of(const char* event, Fields fields) const {
  fields.insert(fields.begin(), {{"event", event}, {"process", process_}, {"time", now_us()}});
  return json_line(fields);
}

void Trace::write(const std::string& lines) {
  if (!lines.empty()) file_.append(lines);
  const std::string problem = file_.take_problem();
  if (!problem.empty()) session().log.say(LogLevel::warn, "trace", problem);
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

  std::unique_lock lock(stacks_mutex_);
  if (const auto known = stack_ids_.find(hash); known != stack_ids_.end()) return known->second;
  lock.unlock();

  const Stack stack(returns, python);
  const auto native_frames = stack.native_frames();
  const auto python_frames = stack.python_frames();
  std::uint64_t id = 0;
  for (const auto* frames : {&native_frames, &python_frames}) {
    for (const std::string& frame : *frames) id = mixed(id, std::hash<std::string>{}(frame)) & kExactInJson;
  }
  const std::string line =
      line_of("stack", {{"stack", id}, {"native", native_frames}, {"python", python_frames}});
  lock.lock();
  if (written_stacks_.insert(id).second) file_.append(line);
  return stack_ids_[hash] = id;
}

// A process that is killed writes no last line, so its job's other processes say who is left.
std::string Trace::members_line(Card& card) const {
  std::vector<std::string> pids{std::to_string(getpid())};
  for (const auto& holder : card.share->holders_in(own_job())) pids.push_back(std::to_string(holder.pid));
  return line_of("members", {{"gpu", std::int64_t{card.ordinal()}}, {"pids", pids}});
}

void Trace::write_changes() {
  const std::unique_ptr<std::vector<Change>> changes(std::exchange(unwritten, nullptr));
  const std::uint64_t stack = changes ? stack_id() : 0;
  std::string lines;
  auto out = std::back_inserter(lines);
  std::string members;
  std::string introductions;

  std::unique_lock locked(books().lock);
  const std::uint64_t time = now_us();
  for (Card* card = books().cards; card != nullptr; card = card->next) {
    const bool is_new = !cards_.contains(card);
    CardState& state = cards_[card];
    const Bytes used = card->budget.used() - card->budget.in_transit();
    const bool has_changes = changes && std::ranges::count(*changes, card, &Change::card) > 0;
    if (!is_new && !has_changes && used == state.used) continue;
    card->budget.used_by_job(/*forgets_the_dead=*/true);
    const CardState now{used, card->budget.limit(),
                        card->share ? card->share->count_holders_in(own_job()) : 0};
    if (is_new || now.limit != state.limit) {
      introductions += line_of("gpu", {{"gpu", std::int64_t{card->ordinal()}},
                                       {"uuid", card->facts.name.uuid},
                                       {"total", card->facts.total},
                                       {"limit", now.limit == kUnlimited ? 0 : now.limit}});
    }
    if (card->share && (is_new || now.other_holders < state.other_holders)) members += members_line(*card);
    state = now;
    if (!has_changes) {
      fmt::format_to(
          out, FMT_COMPILE("{{\"event\":\"usage\",\"process\":{},\"time\":{},\"gpu\":{},\"used\":{}}}\n"),
          process_, time, card->ordinal(), used);
    }
  }
  for (const Change& change : changes ? std::span(*changes) : std::span<Change>()) {
    fmt::format_to(
        out,
        FMT_COMPILE(
            "{{\"event\":\"{}\",\"process\":{},\"time\":{},\"gpu\":{},\"used\":{},\"size\":{},\"stack\":{},"),
        change.event, process_, time, change.card->ordinal(), cards_[change.card].used, change.size, stack);
    if (change.id == 0) {
      fmt::format_to(out, FMT_COMPILE("\"call\":\"{}\"}}\n"), active_hook(Api::driver)->base);
    } else {
      fmt::format_to(out, FMT_COMPILE("\"kind\":\"{}\",\"id\":{}}}\n"),
                     kKindIds[static_cast<std::size_t>(change.kind)], change.id);
    }
  }
  // Under the lock, so that no other thread's line about a card comes before the card's own.
  if (!introductions.empty()) file_.append(introductions);
  locked.unlock();

  write(members.empty() ? lines : members + lines);
}

void Trace::flush(const Hook& hook, const void* real, int code) noexcept {
  const Uncancellable uncancellable;
  const SignalsDeferred signals;
  try {
    const bool is_refusal = unwritten != nullptr && unwritten->back().id == 0;
    write_changes();
    if (code == 0 || is_refusal) return;
    write(line_of("failed", {{"call", hook.base},
                             {"code", std::int64_t{code}},
                             {"error", error_name(hook.api, real, code)},
                             {"stack", stack_id()}}));
  } catch (const std::exception&) {  // Out of host memory: the lines are lost.
  }
}

void Trace::finish() noexcept {
  std::array<char, 128> line{};
  const char* end = fmt::format_to(
      line.data(), FMT_COMPILE("{{\"event\":\"exit\",\"process\":{},\"time\":{}}}\n"), process_, now_us());
  const SignalsDeferred signals;
  try {
    file_.append(std::string_view(line.data(), end));
  } catch (const std::exception&) {  // Out of host memory: the process reads as one that was killed.
  }
}

}  // namespace gpuguard
