// Writes the members of a JSON object, for the log and for the trace.
#pragma once

#include <fmt/format.h>

#include <string>
#include <variant>
#include <vector>

#include "diagnosis/facts/facts.h"

namespace gpuguard {

using diagnosis::Labelled;
using FieldValue = std::variant<std::int64_t, std::uint64_t, std::string, std::vector<std::string>, Labelled>;
using Fields = std::vector<std::pair<std::string_view, FieldValue>>;

// Text of gpuguard's own that needs no escape.
struct Word {
  std::string_view text;
};

// Numbers and words take no allocation, since a trace has a line for every call.
class JsonMembers {
 public:
  JsonMembers& add(std::string_view name, std::integral auto number) {
    const fmt::format_int digits(number);
    return add_written(name, {digits.data(), digits.size()}, "");
  }
  JsonMembers& add(std::string_view name, Word word) { return add_written(name, word.text, "\""); }
  JsonMembers& add(const Fields& fields);

  // With no braces around them.
  [[nodiscard]] std::string_view text() const { return {text_.data(), text_.size()}; }

 private:
  JsonMembers& add_written(std::string_view name, std::string_view value, std::string_view quote) {
    if (text_.size() != 0) text_.push_back(',');
    text_.push_back('"');
    for (const std::string_view part : {name, std::string_view("\":"), quote, value, quote})
      text_.append(part);
    return *this;
  }

  fmt::memory_buffer text_;
};

}  // namespace gpuguard
