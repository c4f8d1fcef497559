// Failures that a program may get over, and that only its end can confirm.
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "diagnosis/probes/probes.h"
#include "diagnosis/rules/rules.h"
#include "shim/explain/explain.h"
#include "shim/explain/loads.h"
#include "shim/interruption.h"
#include "shim/loader/libraries.h"
#include "shim/session.h"

namespace gpuguard {
namespace {

using diagnosis::Incident;

// Many programs look for libcuda and do well without it. One that calls the CUDA runtime itself does not.
bool needed_the_driver(const LoadRequest& request) {
  const bool has_cpu_fallback = std::ranges::any_of(loaded_libraries(), [](const std::string& path) {
    return contains(path, "torch") || contains(path, "tensorflow") || contains(path, "jax") ||
           contains(path, "onnxruntime");
  });
  return !has_cpu_fallback && (request.caller.empty() || contains(request.caller, "libcudart"));
}

void tell(std::optional<HeldBack>& held) {
  std::unique_lock lock(history().mutex);
  auto failure = std::exchange(held, std::nullopt);
  lock.unlock();
  if (!failure) return;
  explain(failure->event, failure->incident);
  session().log.write(failure->event);
}

// A static runtime shows its version only by what it asks of cuGetProcAddress.
void check_static_runtime() {
  Incident incident;
  incident.needed_cuda = diagnosis::Version::of_cuda(history().newest_requested_cuda);
  if (!is_too_new(*incident.needed_cuda, diagnosis::Version::of_cuda(history().driver_cuda))) return;
  incident.needed_by = "the program";
  explain_problem("the CUDA runtime never started the driver", incident);
}

// PyTorch reads cuDNN's version and raises an error, which the script may catch.
void check_cudnn(bool has_failed) {
  diagnosis::Facts facts;
  std::unique_lock lock(history().mutex);
  facts.incident.cudnn = history().cudnn;
  if (has_failed) facts.incident.loader_error = history().loader_error;
  lock.unlock();
  const bool is_suspect = facts.incident.cudnn && (has_failed || !history().has_cudnn_handle);
  if (!is_suspect && facts.incident.loader_error.empty()) return;
  facts.frameworks = diagnosis::probe_frameworks(loaded_libraries());
  if (has_failed || !diagnosis::apply_rules(facts).empty()) {
    explain_problem(has_failed ? "the program failed, and its CUDA libraries do not fit together"
                               : "the program did not use the cuDNN that it loaded",
                    facts.incident);
  }
}

void explain_the_end(bool has_failed) {
  History& known = history();
  if (const auto request = known.has_tried_init ? std::nullopt : failed_load("libcuda.so");
      request && !request->was_ever_loaded) {
    return explain_failed_load(*request, has_failed || needed_the_driver(*request));
  }
  if (!known.has_tried_init) tell(known.nvml_failure);
  if (!known.has_tried_init && known.driver_cuda != 0) check_static_runtime();
  if (has_failed || !known.has_loaded_code) tell(known.code_failure);
  // Some parts of cuDNN are optional.
  if (const auto request = failed_load(has_failed ? "libcudnn" : "libcudnn.so");
      request && (has_failed || !request->was_ever_loaded)) {
    return explain_failed_load(*request, has_failed);
  }
  check_cudnn(has_failed);
}

}  // namespace

void watch_exit() {
  if (history().is_watching_exit.exchange(true)) return;
  const auto at_exit = [](int status, void* watched) {
    // A forked child inherits this handler, but not the history.
    if (watched != the_history.peek() || is_hook_interrupted()) return;
    try {
      explain_the_end(status != 0);
    } catch (const std::exception&) {  // Out of host memory: the exit goes on unexplained.
    }
  };
  on_exit(at_exit, &history());
}

}  // namespace gpuguard
