// One entry in the log. The text and JSON forms are renderings of it.
#pragma once

#include "diagnosis/rules/finding.h"
#include "policy/settings/settings.h"
#include "shim/reporting/json_members.h"
#include "shim/system/stack.h"

namespace gpuguard {

struct Entry {
  LogLevel level = LogLevel::info;
  std::string_view name;
  std::string message;
  Fields fields{};   // for JSON
  Labelled notes{};  // for text, a line each
  std::optional<Stack> stack{};
  std::vector<diagnosis::Finding> findings{};  // for JSON, a line each
};

}  // namespace gpuguard
