#include <fmt/format.h>
#include <unistd.h>

#include <array>
#include <ctime>
#include <nlohmann/json.hpp>

#include "policy/base/text.h"
#include "shim/reporting/entry.h"

namespace gpuguard {
namespace {

using Json = nlohmann::ordered_json;

std::string utc_now() {
  timespec now{};
  tm parts{};
  clock_gettime(CLOCK_REALTIME, &now);
  gmtime_r(&now.tv_sec, &parts);
  return fmt::format("{}-{:02}-{:02}T{:02}:{:02}:{:02}.{:06}Z", parts.tm_year + 1900, parts.tm_mon + 1,
                     parts.tm_mday, parts.tm_hour, parts.tm_min, parts.tm_sec, now.tv_nsec / 1000);
}

Json to_json(const auto& value) { return value; }

Json to_json(const Labelled& values) {
  Json object = Json::object();
  for (const auto& [label, value] : values) object[label] = value;
  return object;
}

}  // namespace

std::string render_text(const Entry& event) {
  std::string text = fmt::format("gpuguard[{}]: {}\n", getpid(), printable(event.message));
  const auto add_note = [&](const std::string& label, const std::string& note) {
    if (!note.empty()) text += fmt::format("  {:<7} {}\n", label + ':', printable(note));
  };
  for (const auto& [label, note] : event.notes) add_note(label, note);
  if (event.stack) add_note("from", event.stack->summary());
  return text;
}

std::string json_line(const Fields& fields) {
  Json line = Json::object();
  for (const auto& [key, value] : fields)
    line[std::string(key)] = std::visit([](const auto& held) { return to_json(held); }, value);
  return line.dump(-1, ' ', true, Json::error_handler_t::replace) + '\n';
}

std::string render_json(const Entry& event) {
  constexpr std::array kLevelNames{"trace", "debug", "info", "warn", "error", "critical"};
  Fields fields{{"time", utc_now()},
                {"pid", std::int64_t{getpid()}},
                {"level", kLevelNames.at(static_cast<std::size_t>(event.level))},
                {"event", std::string(event.name)},
                {"message", event.message}};
  fields.insert(fields.end(), event.fields.begin(), event.fields.end());
  if (event.stack) fields.emplace_back("stack", event.stack->frames());
  std::string lines = json_line(fields);
  for (const Entry& follower : event.followers) lines += render_json(follower);
  return lines;
}

}  // namespace gpuguard
