#include "shim/explain/loads.h"

#include "policy/files.h"
#include "policy/text.h"
#include "shim/explain/explain.h"
#include "shim/loader/libraries.h"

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

void note_load_request(const char* name, const void* caller) {
  latest_request = {};
  const auto file = file_name(name != nullptr ? name : "");
  if (!file.starts_with("libcuda.so") && !file.starts_with("libcudnn")) return;
  judge_load_requests();
  LoadRequest request{name, is_in_program(caller) ? "" : path_holding(caller)};
  watch_exit();
  const std::lock_guard lock(history().mutex);
  if (history().requests.size() >= kMostLibraries) return;
  LoadRequest& latest = history().requests[std::string(file.substr(0, file.find(".so")))];
  request.was_ever_loaded = latest.was_ever_loaded;
  latest = std::move(request);
  latest_request = {&history(), &latest};
}

char* note_loader_error(char* error, const void* caller) {
  const auto [owner, request] = std::exchange(latest_request, {});
  // After a dlopen that worked, the error is some dlsym's.
  const bool is_of_request =
      owner != nullptr && owner == the_history.peek() && !contains(error, "undefined symbol: cu");
  if (!is_of_request && !contains(error, "libcudnn") && !contains(error, "nvJitLink") &&
      !contains(error, "cublasLt")) {
    return error;
  }
  watch_exit();
  std::unique_lock lock(history().mutex);
  (is_of_request ? request->error : history().loader_error) = error;
  if (!is_of_request) return error;
  const LoadRequest failed = *request;
  lock.unlock();
  if (!is_fatal(failed, caller)) return error;
  char* kept = (new std::string(failed.error))->data();
  explain_failed_load(failed, true);
  return kept;
}

void judge_load_requests() {
  History* known = the_history.peek();
  if (known == nullptr) return;
  std::unique_lock lock(known->mutex);
  for (auto& [library, request] : known->requests) {
    if (request.is_loaded) continue;
    const std::string name = request.name;
    lock.unlock();
    const bool is_loaded = static_cast<bool>(Library::already_loaded(name));
    lock.lock();
    if (is_loaded) request.was_ever_loaded = true;
    if (is_loaded && request.name == name) request.is_loaded = true;
  }
}

std::optional<LoadRequest> failed_load(std::string_view family) {
  judge_load_requests();
  const std::lock_guard lock(history().mutex);
  for (const auto& [library, request] : history().requests) {
    if (!request.is_loaded && file_name(request.name).starts_with(family)) return request;
  }
  return std::nullopt;
}

}  // namespace gpuguard
