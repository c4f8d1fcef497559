// Tells the user why a start failed.
#pragma once

#include "diagnosis/diagnose.h"
#include "shim/explain/history.h"

namespace gpuguard {

// Completes an incident with what the history and the driver know.
diagnosis::Incident completed(diagnosis::Incident incident);

// Adds the cause and the fix to a failure, or says that the cause is unknown.
void explain(Event& failure, const diagnosis::Incident& incident);

void add_finding(Event& event, const diagnosis::Finding& finding);

// For trouble in which no hooked call fails. It speaks only if a rule applies.
void explain_problem(const std::string& headline, const diagnosis::Incident& incident,
                     bool only_with_hardware = false);
void explain_failed_load(const LoadRequest& request, bool is_surely_a_fault);

// Has the failures that only the end can confirm looked at on exit.
void watch_exit();

}  // namespace gpuguard
