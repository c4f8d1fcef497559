// Something worth telling the user. The text and JSON logs are renderings of it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "policy/settings.h"
#include "shim/log/stack.h"

namespace gpuguard {

using Labelled = std::vector<std::pair<std::string, std::string>>;
using FieldValue = std::variant<std::int64_t, std::uint64_t, std::string, std::vector<std::string>, Labelled>;
using Fields = std::vector<std::pair<std::string_view, FieldValue>>;

struct Event {
  LogLevel level = LogLevel::info;
  std::string_view name;
  std::string message;
  Fields fields{};   // for JSON
  Labelled notes{};  // for text, a line each
  std::optional<Stack> stack{};
  std::vector<Event> followers{};  // JSON's own lines for what the notes say
};

// Each ends with a newline.
std::string render_text(const Event& event);
std::string render_json(const Event& event);
std::string json_line(const Fields& fields);

}  // namespace gpuguard
