#include "shim/reporting/json_members.h"

#include <nlohmann/json.hpp>

namespace gpuguard {
namespace {

using Json = nlohmann::ordered_json;

Json to_json(const auto& value) { return value; }

Json to_json(const Labelled& values) {
  Json object = Json::object();
  for (const auto& [label, value] : values) object[label] = value;
  return object;
}

}  // namespace

JsonMembers& JsonMembers::add(const Fields& fields) {
  for (const auto& [name, value] : fields) {
    const Json json = std::visit([](const auto& held) { return to_json(held); }, value);
    add_written(name, json.dump(-1, ' ', true, Json::error_handler_t::replace), "");
  }
  return *this;
}

}  // namespace gpuguard
