#include "shim/growth.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "policy/growth.h"
#include "shim/loader/libraries.h"

namespace gpuguard {
namespace {

// bash defines its own getenv and setenv, which are not ready before its main.
const char* entry_for(std::string_view prefix) {
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    if (std::string_view(*entry).starts_with(prefix)) return *entry;
  }
  return nullptr;
}

std::string_view value_of(const GrowthSwitch& row) {
  const std::string prefix = std::string(row.variable) + '=';
  const char* entry = entry_for(prefix);
  return entry == nullptr ? "" : entry + prefix.size();
}

bool set_unless_chosen(const GrowthSwitch& row) {
  if (!value_of(row).empty()) return false;
  reinterpret_cast<decltype(&setenv)>(next_definition("setenv"))(row.variable, row.value, 1);
  return true;
}

}  // namespace

void set_growth_switches_at_load() {
  const std::array<const char*, 2> only_growth{entry_for("GPUGUARD_GROWTH="), nullptr};
  if (only_growth[0] == nullptr || read_settings(only_growth.data()).growth == Growth::off) return;
  for (const GrowthSwitch& row : growth_switches()) set_unless_chosen(row);
}

void set_growth_switches_late(Log& log) {
  for (const GrowthSwitch& row : growth_switches()) {
    const auto shows_framework = [&](const std::string& path) {
      return path.find(row.early_only_marker) != std::string::npos;
    };
    if (set_unless_chosen(row) && row.early_only_marker != nullptr) {
      if (std::ranges::none_of(loaded_libraries(), shows_framework)) continue;
      log.say(LogLevel::warn, "growth",
              fmt::format("GPUGUARD_GROWTH was set after Python started, too late for {}; set it before the "
                          "program starts, or set {}={} beside it",
                          row.framework, row.variable, row.value));
    } else if (value_of(row) == row.value) {
      log.say(LogLevel::info, "growth",
              fmt::format("growth: {} by its own switch, {}={}", row.framework, row.variable, row.value));
    } else {
      log.say(LogLevel::info, "growth",
              fmt::format("growth: {} keeps your {}={}", row.framework, row.variable, value_of(row)));
    }
  }
}

}  // namespace gpuguard
