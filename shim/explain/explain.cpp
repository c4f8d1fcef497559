#include "shim/explain/explain.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "policy/files.h"
#include "shim/books/cards.h"
#include "shim/books/meter.h"
#include "shim/books/streams.h"

namespace gpuguard {
namespace {

using diagnosis::Diagnosis;
using diagnosis::Incident;
using diagnosis::Stage;
using diagnosis::Version;

Diagnosis diagnose(const Incident& incident) {
  return diagnosis::diagnose(incident, {next_loader().open, next_dlsym(), next_loader().error});
}

// It keeps no reference: a program may close a libcuda that failed, and load another.
std::optional<Version> driver_cuda() {
  int version = history().driver_cuda;
  const Library libcuda = Library::already_loaded("libcuda.so.1");
  if (const auto ask = libcuda.function<decltype(cuDriverGetVersion)>("cuDriverGetVersion")) ask(&version);
  return version > 0 ? std::optional(Version::of_cuda(version)) : std::nullopt;
}

void ask_driver(Incident& incident) {
  const Driver& calls = driver();
  int count = 0;
  if (calls.cuDeviceGetCount(&count) != CUDA_SUCCESS) return;
  incident.device_count = count;
  CUdevice current = 0;
  const bool has_context = calls.cuCtxGetDevice(&current) == CUDA_SUCCESS;
  const CUdevice device = incident.ordinal.value_or(current);
  if (device < 0 || device >= count) return;

  const RelaxedCapture relaxed;
  if (MemoryFigures real;
      has_context && device == current && calls.cuMemGetInfo_v2(&real.free, &real.total) == CUDA_SUCCESS) {
    incident.memory = real;
  }
  incident.card_uuid = uuid_of(device);
  incident.is_integrated = attribute_of(device, CU_DEVICE_ATTRIBUTE_INTEGRATED) != 0;
  if (const Bytes major = attribute_of(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)) {
    incident.compute_capability = Version::find(
        fmt::format("{}.{}", major, attribute_of(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)));
  }
}

bool is_new(const std::string& cause) {
  const std::lock_guard lock(history().mutex);
  return history().causes_told.insert(cause).second;
}

void add_unknown_cause(Event& failure, const Incident& incident, const Diagnosis& diagnosis) {
  add_finding(failure, unknown_cause(incident, diagnosis));
  const auto fix = failure.notes.back();
  failure.notes = {{"cause", "unknown"}};
  if (!is_new("unknown")) return;
  failure.notes.insert(failure.notes.end(), diagnosis.facts.begin(), diagnosis.facts.end());
  failure.notes.emplace_back("calls", fmt::format("{}", fmt::join(incident.recent_calls, ", ")));
  failure.notes.push_back(fix);
}

}  // namespace

Incident completed(Incident incident) {
  History& known = history();
  incident.has_cuda_started = known.has_cuda_started;
  incident.largest_allocation = largest_allocation;
  if (const int starter = pid_that_started_cuda; starter != 0 && starter != getpid())
    incident.started_by_pid = starter;
  if (incident.call == "cuInit")
    incident.setting_error = fmt::format("{}", fmt::join(session().settings.errors, "; "));
  {
    const std::lock_guard lock(known.mutex);
    incident.recent_calls.clear();
    for (const auto& [call, code] : known.recent_calls)
      incident.recent_calls.push_back(fmt::format("{}={}", call, code));
    if (incident.stage == Stage::none || incident.call.starts_with("cudnn")) {
      incident.cudnn = known.cudnn;
      incident.cudnn_path = known.cudnn_path;
    }
  }
  const OwnCalls own(Api::driver);
  incident.driver_cuda = driver_cuda();
  if (incident.has_cuda_started) ask_driver(incident);
  return incident;
}

void add_finding(Event& event, const diagnosis::Finding& finding) {
  const char* certainty = finding.is_certain ? "certain" : "likely";
  const auto cause =
      fmt::format("{}{} ({})", finding.is_certain ? "" : "likely, ", finding.evidence, finding.cause);
  event.notes.emplace_back(event.followers.empty() ? "cause" : "also", cause);
  event.notes.emplace_back("fix", finding.fix);
  event.followers.push_back({event.level,
                             "diagnosis",
                             cause,
                             {{"cause", finding.cause},
                              {"certainty", certainty},
                              {"evidence", finding.evidence},
                              {"fix", finding.fix}}});
}

void explain(Event& failure, const Incident& incident) {
  std::unique_lock lock(history().mutex);
  const std::string init_cause = history().has_cuda_started ? "" : history().init_cause;
  lock.unlock();
  if (!init_cause.empty() && incident.stage != Stage::init) {
    failure.notes.emplace_back("cause", fmt::format("CUDA did not start, as above ({})", init_cause));
    return;
  }

  const Diagnosis diagnosis = diagnose(incident);
  for (const auto& finding : diagnosis.findings) {
    is_new(finding.cause);
    add_finding(failure, finding);
  }
  if (diagnosis.findings.empty()) add_unknown_cause(failure, incident, diagnosis);
  lock.lock();
  if (incident.stage == Stage::init)
    history().init_cause = diagnosis.findings.empty() ? "unknown" : diagnosis.findings[0].cause;
}

void explain_problem(const std::string& headline, const Incident& incident, bool only_with_hardware) {
  if (!session().log.shows(LogLevel::error)) return;
  const Diagnosis diagnosis = diagnose(completed(incident));
  if (only_with_hardware && !diagnosis.has_nvidia_hardware && !session().log.shows(LogLevel::info)) return;
  Event problem{LogLevel::error, "problem", headline};
  for (const auto& finding : diagnosis.findings) {
    if (is_new(finding.cause)) add_finding(problem, finding);
  }
  if (!problem.followers.empty()) session().log.write(problem);
}

void explain_failed_load(const LoadRequest& request, bool is_surely_a_fault) {
  Incident incident;
  incident.stage = file_name(request.name).starts_with("libcuda.so") ? Stage::loading : Stage::none;
  incident.missing_library = request.name;
  incident.loader_error = request.error;
  const auto caller = request.caller.empty() ? "the program" : file_name(request.caller);
  explain_problem(fmt::format("dlopen(\"{}\") by {} failed", request.name, caller), incident,
                  !is_surely_a_fault);
}

}  // namespace gpuguard
