// One entry in the log. The text and JSON forms are renderings of it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "policy/settings/settings.h"
#include "shim/system/stack.h"

namespace gpuguard {

using Labelled = std::vector<std::pair<std::string, std::string>>;
using FieldValue = std::variant<std::int64_t, std::uint64_t, std::string, std::vector<std::string>, Labelled>;
using Fields = std::vector<std::pair<std::string_view, FieldValue>>;

struct Entry {
  LogLevel level = LogLevel::info;
  std::string_view name;
  std::string message;
  Fields fields{};   // for JSON
  Labelled notes{};  // for text, a line each
  std::optional<Stack> stack{};
  std::vector<Entry> followers{};  // JSON's own lines for what the notes say
};

// Each ends with a newline.
std::string render_text(const Entry& event);
std::string render_json(const Entry& event);
std::string json_line(const Fields& fields);

}  // namespace gpuguard
