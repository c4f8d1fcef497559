// What has happened in this process that may later explain a failure. Keeping it reads no file.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <optional>
#include <set>

#include "diagnosis/facts.h"
#include "shim/lazy.h"
#include "shim/log/event.h"

namespace gpuguard {

// The latest dlopen of one of NVIDIA's libraries, under whichever name.
struct LoadRequest {
  std::string name;
  std::string caller;
  std::string error{};
  bool is_loaded = false;
  bool was_ever_loaded = false;
};

// A failure that is worth telling only if the program turns out not to have got over it.
struct HeldBack {
  Event event;
  diagnosis::Incident incident;
};

struct History {
  std::atomic<bool> has_tried_init = false;
  std::atomic<bool> has_cuda_started = false;
  std::atomic<bool> has_loaded_code = false;
  std::atomic<bool> has_cudnn_handle = false;
  std::atomic<bool> has_checked_dropped_cudnn = false;
  std::atomic<bool> is_watching_exit = false;
  std::atomic<int> driver_cuda = 0;
  std::atomic<int> newest_requested_cuda = 0;  // of cuGetProcAddress
  std::atomic<const void*> cudnn_function = nullptr;

  // Guards the rest. Never held across a call to the loader.
  std::mutex mutex;
  std::deque<std::pair<const char*, int>> recent_calls;  // name and code
  std::map<std::string, LoadRequest> requests;           // by the name before ".so"
  std::string loader_error;
  std::optional<diagnosis::Version> cudnn;
  std::string cudnn_path;
  std::optional<HeldBack> nvml_failure;
  std::optional<HeldBack> code_failure;
  std::string init_cause;
  std::set<std::string> causes_told;
};

inline constinit Lazy<History> the_history;
inline History& history() { return the_history.get(); }

// These two outlive a fork.
inline constinit std::atomic<int> pid_that_started_cuda = 0;
inline constinit std::atomic<Bytes> largest_allocation = 0;

}  // namespace gpuguard
