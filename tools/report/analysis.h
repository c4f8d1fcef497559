// Follows a trace in one pass. Its memory grows with live allocations and distinct stacks, not with events.
#pragma once

#include <list>
#include <map>
#include <unordered_map>

#include "policy/base/flat_map.h"
#include "tools/report/records.h"
#include "tools/report/timeline.h"

namespace gpuguard::report {

struct CallStack {
  std::vector<std::string> native;  // innermost first
  std::vector<std::string> python;

  // The library that asked, leaving out those that only pass a request on.
  [[nodiscard]] std::string library() const;
  // The innermost line of the user's own Python, or failing that the best that there is.
  [[nodiscard]] std::string line() const;
  // The user's line that led to that one, or "".
  [[nodiscard]] std::string caller() const;
};

// What one stack holds. Its figure at the peak is copied only when it next changes, so a new peak costs
// nothing.
struct Site {
  Bytes live = 0;
  Bytes saved = 0;
  std::uint64_t saved_for_peak = 0;
  Bytes never_freed = 0;
};

struct Refusal {
  std::string call;
  Bytes size;
  Bytes used;
  std::uint64_t first_time;
  const CallStack* stack;
  std::uint64_t count;
};

struct Run;

// One process on one card.
struct Holder {
  Run* run;
  std::uint64_t pid;
  std::string name;
  Bytes used = 0;
  Bytes peak = 0;
  std::uint64_t used_at = 0;
  Timeline timeline{};
  FlatMap<std::uint64_t, std::pair<Site*, Bytes>> live{};
};

// One job on one card.
struct Run {
  std::string job;
  std::string uuid;
  Bytes total = 0;
  Bytes limit = 0;  // 0 for none
  Bytes used = 0;
  Bytes peak = 0;
  Bytes most_wanted = 0;
  std::uint64_t peak_time = 0;
  std::uint64_t peaks = 0;
  std::uint64_t first_time = 0;
  std::uint64_t last_time = 0;
  Timeline timeline;
  Timeline refusal_marks;
  std::list<Holder> holders;
  std::unordered_map<const CallStack*, Site> sites;
  std::map<std::pair<const CallStack*, Bytes>, Refusal> refusals;
  std::uint64_t refusal_count = 0;

  [[nodiscard]] Bytes at_peak(const Site& site) const {
    return site.saved_for_peak == peaks ? site.saved : site.live;
  }
};

class Analysis {
 public:
  // Returns the holder that the record is about, if any. Throws BadRecord.
  const Holder* take(const Record& record);
  void finish();

  // Highest peak first.
  [[nodiscard]] std::vector<const Run*> runs() const;
  // A count for each "call: error at line".
  [[nodiscard]] const std::map<std::string, std::uint64_t>& failures() const { return failures_; }
  [[nodiscard]] bool is_empty() const { return processes_.empty(); }

 private:
  struct Process {
    Record start;
    std::map<std::uint64_t, Holder*> holders{};
    std::unordered_map<std::uint64_t, CallStack> stacks{};
  };

  void introduce_card(Process& process, const Record& record);

  std::unordered_map<std::uint64_t, Process> processes_;
  std::map<std::string, Run> runs_;
  std::map<std::string, std::uint64_t> failures_;
};

}  // namespace gpuguard::report
