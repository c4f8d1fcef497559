#include "tools/report/perfetto.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

namespace gpuguard::report {

PerfettoWriter::PerfettoWriter(std::ostream& out) : out_(out) { out_ << R"({"traceEvents":[)"; }

void PerfettoWriter::add(const Record& record, const Holder* holder) {
  const std::size_t number = numbers_.try_emplace(record.process, numbers_.size() + 1).first->second;
  const auto write = [&](char phase, std::string_view name, const std::string& details) {
    out_ << std::exchange(separator_, ",\n")
         << fmt::format(R"({{"ph":"{}","pid":{},"tid":{},"ts":{},"name":"{}","args":{}}})", phase, number,
                        number, record.time, name, details);
  };
  using Json = nlohmann::json;
  if (record.event == "start")
    write('M', "process_name", Json{{"name", fmt::format("{} {}", record.name, record.pid)}}.dump());
  if (holder != nullptr)
    write('C', fmt::format("GPU {}", record.gpu), fmt::format(R"({{"bytes":{}}})", holder->used));
  if (record.event == "refused")
    write('i', "refused", Json{{"call", record.call}, {"size", record.size}}.dump());
  if (record.event == "failed")
    write('i', "failed", Json{{"call", record.call}, {"error", record.error}}.dump());
}

void PerfettoWriter::finish() { out_ << "\n]}\n"; }

}  // namespace gpuguard::report
