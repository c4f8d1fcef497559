#include "tools/report/analysis.h"

#include <fmt/format.h>

#include "policy/base/text.h"
#include "policy/memory/trace_format.h"

namespace gpuguard::report {
namespace {

constexpr std::size_t kMostDistinctRefusals = 10'000;

// "libc10.so" from "name (libc10.so+0x12)" or from "libc10.so+0x12".
std::string_view file_of(std::string_view frame) {
  frame = frame.substr(0, frame.rfind("+0x"));
  const auto open = frame.rfind(" (");
  return open == std::string_view::npos ? frame : frame.substr(open + 2);
}

const std::string* first_asking_frame(const CallStack& stack) {
  for (const std::string& frame : stack.native) {
    const auto file = file_of(frame);
    if (!file.starts_with("libcudart") && !file.starts_with("libcuda.") && !file.starts_with("libffi"))
      return &frame;
  }
  return nullptr;
}

auto& defined(auto& known, std::uint64_t key, const char* what) {
  const auto found = known.find(key);
  if (found == known.end())
    throw BadRecord(fmt::format("{} {} has no line of its own before this one", what, key));
  return found->second;
}

void change(const Run& run, Site& site, Bytes added, Bytes removed) {
  site.saved = run.at_peak(site);
  site.saved_for_peak = run.peaks;
  site.live += added - removed;
}

void set_used(Holder& holder, std::uint64_t time, Bytes used) {
  // Threads write their lines in any order.
  if (time < holder.used_at) return;
  Run& run = *holder.run;
  run.used += used - std::exchange(holder.used, used);
  run.last_time = std::max(run.last_time, time);
  holder.used_at = time;
  holder.peak = std::max(holder.peak, used);
  holder.timeline.add(time, used);
  run.timeline.add(time, run.used);
  if (run.used < run.peak || used == 0) return;
  if (run.used > run.peak) run.peak_time = time;
  run.peak = run.used;
}

void leave(Holder& holder, std::uint64_t time) {
  for (const auto& [id, allocation] : std::exchange(holder.live, {})) {
    change(*holder.run, *allocation.first, 0, allocation.second);
    allocation.first->never_freed += allocation.second;
  }
  if (holder.used != 0) set_used(holder, std::max(time, holder.used_at), 0);
}

void add_refusal(Run& run, const Record& record, const CallStack& stack) {
  ++run.refusal_count;
  run.most_wanted = std::max(run.most_wanted, plus(run.used, record.size));
  run.refusal_marks.add(record.time, run.used);
  if (run.refusals.size() == kMostDistinctRefusals && !run.refusals.contains({&stack, record.size})) return;
  ++run.refusals
        .try_emplace({&stack, record.size},
                     Refusal{record.call, record.size, run.used, record.time, &stack, 0})
        .first->second.count;
}

}  // namespace

std::string CallStack::library() const {
  const std::string* frame = first_asking_frame(*this);
  return frame != nullptr ? std::string(file_of(*frame)) : "(unknown)";
}

std::string CallStack::line() const {
  if (const auto own = std::ranges::find_if_not(python, is_installed_python); own != python.end())
    return *own;
  if (!python.empty()) return python.front();
  const std::string* frame = first_asking_frame(*this);
  return frame != nullptr ? *frame : "(unknown)";
}

std::string CallStack::caller() const {
  const std::string callee = line();
  const auto is_caller = [&](const std::string& frame) {
    return !is_installed_python(frame) && frame != callee && !frame.ends_with("comp>");
  };
  const auto found = std::ranges::find_if(python, is_caller);
  return found != python.end() ? *found : "";
}

void Analysis::introduce_card(Process& process, const Record& record) {
  const Record& start = process.start;
  Run& run = runs_[fmt::format(
      "{} {} {}", start.host, record.uuid.empty() ? std::to_string(record.gpu) : record.uuid, start.job_key)];
  if (run.holders.empty()) run.first_time = run.last_time = record.time;
  run.job = start.job;
  run.uuid = record.uuid;
  run.total = record.total;
  run.limit = record.limit;
  if (!process.holders.contains(record.gpu))
    process.holders[record.gpu] = &run.holders.emplace_back(Holder{&run, start.pid, start.name});
}

const Holder* Analysis::take(const Record& record) {
  const std::string_view event = record.event;
  if (event == "start") {
    if (record.format != kTraceFormat) throw BadRecord("this is not a gpuguard trace");
    if (record.version > kTraceVersion)
      throw BadRecord(
          fmt::format("this trace has format version {}; upgrade gpuguard to read it", record.version));
    if (!processes_.try_emplace(record.process, Process{record}).second)
      throw BadRecord("this process has started before; is a trace given twice?");
    return nullptr;
  }
  Process& process = defined(processes_, record.process, "process");
  if (event == "stack") process.stacks.try_emplace(record.stack, CallStack{record.native, record.python});
  if (event == "gpu") introduce_card(process, record);
  if (event == "failed")
    ++failures_[fmt::format("{}: {} at {}", record.call, record.error,
                            defined(process.stacks, record.stack, "stack").line())];
  if (event == "exit") {
    for (const auto& [gpu, holder] : process.holders) leave(*holder, record.time);
  }
  if (event == "stack" || event == "gpu" || event == "failed" || event == "exit") return nullptr;

  Holder& holder = *defined(process.holders, record.gpu, "gpu");
  Run& run = *holder.run;
  if (event == "members") {
    for (Holder& other : run.holders) {
      if (other.used != 0 && other.used_at < record.time &&
          std::ranges::count(record.pids, std::to_string(other.pid)) == 0)
        leave(other, record.time);
    }
    return nullptr;
  }
  if (event == "alloc") {
    Site& site = run.sites[&defined(process.stacks, record.stack, "stack")];
    if (!holder.live.try_emplace(record.id, &site, record.size).second)
      throw BadRecord(fmt::format("allocation {} is live already", record.id));
    change(run, site, record.size, 0);
  }
  // A free may come after the exit line, from a destructor.
  if (const auto freed = event == "free" ? holder.live.find(record.id) : holder.live.end();
      freed != holder.live.end()) {
    change(run, *freed->second.first, 0, freed->second.second);
    holder.live.erase(freed);
  }
  set_used(holder, record.time, record.used);
  // A pool fills its reserve without raising the total, so an allocation at the peak belongs to it.
  if (run.used == run.peak && event != "free" && (event == "alloc" || run.peak_time == record.time))
    ++run.peaks;
  if (event == "refused") add_refusal(run, record, defined(process.stacks, record.stack, "stack"));
  return &holder;
}

void Analysis::finish() {
  for (auto& [key, run] : runs_) {
    for (Holder& holder : run.holders) leave(holder, run.last_time);
  }
}

std::vector<const Run*> Analysis::runs() const {
  std::vector<const Run*> runs;
  for (const auto& [key, run] : runs_) {
    if (run.peak != 0 || run.refusal_count != 0) runs.push_back(&run);
  }
  std::ranges::stable_sort(runs, std::greater{}, &Run::peak);
  return runs;
}

}  // namespace gpuguard::report
