// What a waiter tells its user.
#pragma once

#include <chrono>

#include "policy/queue/scene.h"

namespace gpuguard::queue {

// On a terminal it is one line that is drawn again and again. Elsewhere it is one line of the log, and one
// more on starting.
class Status {
 public:
  // `may_draw` says that the log is plain text on stderr.
  Status(const Survey& survey, std::chrono::milliseconds longest, bool may_draw,
         std::function<void(const std::string&)> log)
      : survey_(survey), longest_(longest), may_draw_(may_draw), log_(std::move(log)) {}

  // The terminal that this process is in the foreground of, or 0.
  [[nodiscard]] std::uint64_t terminal() const;

  // Of the waiters on one terminal, only one `draws`.
  void show(const Scene& scene, bool draws);
  // `cards` is empty unless the job starts.
  void end(std::span<const Key> cards);

 private:
  void draw(const std::string& line);

  const Survey& survey_;
  const std::chrono::milliseconds longest_;
  const bool may_draw_;
  const std::function<void(const std::string&)> log_;
  const std::uint64_t began_ns_ = boot_time_ns();
  std::string drawn_;
  bool has_waited_ = false;
  bool has_logged_ = false;
};

// "8 GiB on any 1 of 4 GPUs", "all of GPU 0"
std::string what_is_wanted(const Waiting& job, const Survey& survey);

// "45 s", "3 min 20 s", "2 h 5 min"
std::string format_span(std::uint64_t ns);

// A line for each of the waiter's cards, with who holds it.
std::vector<std::string> who_holds_what(const Scene& scene, Survey& survey);

}  // namespace gpuguard::queue
