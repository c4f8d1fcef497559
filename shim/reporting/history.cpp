#include "shim/reporting/history.h"

#include "policy/base/files.h"
#include "policy/base/text.h"
#include "shim/system/libraries.h"

namespace gpuguard {
namespace {

constexpr std::size_t kMostLibraries = 32;

// The request that this thread's next dlerror is about. Entries are never erased, but a fork abandons them.
[[gnu::tls_model("initial-exec")]] constinit thread_local std::pair<History*, LoadRequest*> latest_request{};

// cuDNN 8 aborts when a part fails to load, so there will be no exit to wait for.
bool is_fatal(const LoadRequest& request, const void* caller) {
  return file_name(request.name).starts_with("libcudnn_") && request.name.ends_with(".so.8") &&
         file_name(path_holding(caller)).starts_with("libcudnn");
}

}  // namespace

History::History(void (*watch_exit)(), const History* parents) : watch_exit_(watch_exit) {
  if (parents == nullptr) return;
  pid_that_started_cuda = parents->pid_that_started_cuda.load();
  largest_allocation = parents->largest_allocation.load();
}

bool is_nvidia_library(const char* name) {
  const auto file = file_name(name != nullptr ? name : "");
  return file.starts_with("libcuda.so") || file.starts_with("libcudnn");
}

bool names_nvidia_library(const char* error) {
  return contains(error, "libcudnn") || contains(error, "nvJitLink") || contains(error, "cublasLt");
}

void History::note_load_request(const char* name, const void* caller) {
  latest_request = {};
  if (!is_nvidia_library(name)) return;
  judge_load_requests();
  LoadRequest request{name, is_in_program(caller) ? "" : path_holding(caller)};
  await_exit();
  const auto known = notes.lock();
  if (known->requests.size() >= kMostLibraries) return;
  const auto file = file_name(name);
  LoadRequest& latest = known->requests[std::string(file.substr(0, file.find(".so")))];
  request.was_ever_loaded = latest.was_ever_loaded;
  latest = std::move(request);
  latest_request = {this, &latest};
}

std::optional<LoadRequest> History::note_loader_error(const char* error, const void* caller) {
  const auto [owner, request] = std::exchange(latest_request, {});
  // After a dlopen that worked, the error is some dlsym's.
  const bool is_of_request = owner == this && !contains(error, "undefined symbol: cu");
  if (!is_of_request && !names_nvidia_library(error)) return std::nullopt;
  await_exit();
  LoadRequest failed;
  {
    const auto known = notes.lock();
    (is_of_request ? request->error : known->loader_error) = error;
    if (!is_of_request) return std::nullopt;
    failed = *request;
  }
  return is_fatal(failed, caller) ? std::optional(failed) : std::nullopt;
}

void History::judge_load_requests() {
  std::vector<std::pair<std::string, std::string>> in_doubt;
  for (const auto known = notes.lock(); const auto& [library, request] : known->requests) {
    if (!request.is_loaded) in_doubt.emplace_back(library, request.name);
  }
  for (const auto& [library, name] : in_doubt) {
    if (!Library::already_loaded(name)) continue;
    const auto known = notes.lock();
    LoadRequest& request = known->requests[library];
    request.was_ever_loaded = true;
    request.is_loaded = request.is_loaded || request.name == name;
  }
}

std::optional<LoadRequest> History::failed_load(std::string_view family) {
  judge_load_requests();
  for (const auto known = notes.lock(); const auto& [library, request] : known->requests) {
    if (!request.is_loaded && file_name(request.name).starts_with(family)) return request;
  }
  return std::nullopt;
}

}  // namespace gpuguard
