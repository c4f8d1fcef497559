#include "shim/reporting/at_exit.h"

#include <algorithm>

#include "diagnosis/probes/probes.h"
#include "diagnosis/rules/rules.h"
#include "shim/system/libraries.h"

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

// A static runtime shows its version only by what it asks of cuGetProcAddress.
void check_static_runtime(Explainer& explainer) {
  Incident incident;
  incident.needed_cuda = diagnosis::Version::of_cuda(explainer.history.newest_requested_cuda);
  if (!is_too_new(*incident.needed_cuda, diagnosis::Version::of_cuda(explainer.history.driver_cuda))) return;
  incident.needed_by = "the program";
  explainer.explain_problem("the CUDA runtime never started the driver", incident);
}

// PyTorch reads cuDNN's version and raises an error, which the script may catch.
void check_cudnn(History& history, Explainer& (*explainer)(), bool has_failed) {
  diagnosis::Facts facts;
  facts.incident.cudnn = history.notes.lock()->cudnn;
  if (has_failed) facts.incident.loader_error = history.notes.lock()->loader_error;
  const bool is_suspect = facts.incident.cudnn && (has_failed || !history.has_cudnn_handle);
  if (!is_suspect && facts.incident.loader_error.empty()) return;
  facts.frameworks = diagnosis::probe_frameworks(loaded_libraries());
  if (has_failed || !diagnosis::apply_rules(facts).empty()) {
    explainer().explain_problem(has_failed ? "the program failed, and its CUDA libraries do not fit together"
                                           : "the program did not use the cuDNN that it loaded",
                                facts.incident);
  }
}

}  // namespace

void explain_the_end(History& history, Explainer& (*explainer)(), bool has_failed) {
  if (const auto request = history.has_tried_init ? std::nullopt : history.failed_load("libcuda.so");
      request && !request->was_ever_loaded) {
    return explainer().explain_failed_load(*request, has_failed || needed_the_driver(*request));
  }
  const auto tell = [&](auto held) {
    if (const bool is_held = ((*history.notes.lock()).*held).has_value(); is_held) explainer().tell(held);
  };
  if (!history.has_tried_init) tell(&History::Notes::nvml_failure);
  if (!history.has_tried_init && history.driver_cuda != 0) check_static_runtime(explainer());
  if (has_failed || !history.has_loaded_code) tell(&History::Notes::code_failure);
  // Some parts of cuDNN are optional.
  if (const auto request = history.failed_load(has_failed ? "libcudnn" : "libcudnn.so");
      request && (has_failed || !request->was_ever_loaded)) {
    return explainer().explain_failed_load(*request, has_failed);
  }
  check_cudnn(history, explainer, has_failed);
}

}  // namespace gpuguard
