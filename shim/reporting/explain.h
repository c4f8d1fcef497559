// Tells the user why a start failed.
#pragma once

#include "diagnosis/diagnose.h"
#include "shim/cuda/cuda.h"
#include "shim/reporting/history.h"
#include "shim/reporting/log.h"

namespace gpuguard {

void add_finding(Entry& entry, const diagnosis::Finding& finding);

class Explainer {
 public:
  Explainer(History& known, Log& log, Cuda& cuda, const Settings& settings)
      : history(known), log_(log), cuda_(cuda), settings_(settings) {}

  // Completes an incident with what the history and the driver know.
  diagnosis::Incident completed(diagnosis::Incident incident);

  // Adds the cause and the fix to a failure, or says that the cause is unknown.
  void explain(Entry& failure, const diagnosis::Incident& incident);

  // These two are for trouble in which no hooked call fails. They speak only if a rule applies.
  void explain_problem(const std::string& headline, const diagnosis::Incident& incident,
                       bool only_with_hardware = false);
  void explain_failed_load(const LoadRequest& request, bool is_surely_a_fault);

  // Logs a failure that was held back, if there is one.
  void tell(std::optional<HeldBack> History::Notes::*held);

  History& history;

 private:
  std::optional<diagnosis::Version> driver_cuda();
  void ask_driver(diagnosis::Incident& incident);
  bool is_new(const std::string& cause);
  void add_unknown_cause(Entry& failure, const diagnosis::Incident& incident,
                         const diagnosis::Diagnosis& diagnosis);

  Log& log_;
  Cuda& cuda_;
  const Settings& settings_;
};

}  // namespace gpuguard
