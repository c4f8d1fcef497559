// GPUGUARD_TRACE: a line for each allocation, free, refusal and failure. docs/trace.md has the format.
// The books note changes under their lock, and the hook writes them, with its stack, before it returns.
#pragma once

#include <mutex>
#include <set>

#include "policy/accounts/chain.h"
#include "shim/books/card.h"
#include "shim/loader/hook.h"
#include "shim/log/event.h"
#include "shim/trace/trace_file.h"

namespace gpuguard {

class Trace {
 public:
  Trace(std::string path, const Account& job);

  // These two need the books' lock. `key` tells live allocations apart.
  void allocated(Card& card, Kind kind, std::uint64_t key, Bytes size);
  void freed(Card& card, Kind kind, std::uint64_t key, Bytes size);

  static void refused(Card& card, Bytes size);

  // At the end of each hooked call. `code` is its result.
  void flush(const Hook& hook, const void* real, int code) noexcept;
  // It allocates nothing, since a signal handler may have called exit.
  void finish() noexcept;

 private:
  struct CardState {
    Bytes used = 0;
    Bytes limit = 0;
    std::size_t other_holders = 0;
  };

  void write_changes();
  void write(const std::string& lines);
  std::uint64_t stack_id();
  [[nodiscard]] std::string line_of(const char* event, Fields fields) const;
  [[nodiscard]] std::string members_line(Card& card) const;

  const std::uint64_t process_;
  TraceFile file_;

  // Under the books' lock.
  FlatMap<std::uint64_t, std::uint64_t> ids_;
  std::uint64_t last_id_ = 0;
  FlatMap<const Card*, CardState> cards_;

  std::mutex stacks_mutex_;
  FlatMap<std::uint64_t, std::uint64_t> stack_ids_;  // by a hash of the raw frames
  std::set<std::uint64_t> written_stacks_;
};

}  // namespace gpuguard
