#include "tools/report/records.h"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <list>
#include <nlohmann/json.hpp>
#include <queue>

#include "policy/base/text.h"

namespace gpuguard::report {
namespace {

using Json = nlohmann::json;

constexpr const char* kNotJson = "it is not JSON, one object a line; is this a gpuguard trace?";
constexpr std::size_t kLongestLine = 4 << 20;

struct Field {
  std::string_view name;
  std::string Record::*text = nullptr;
  std::uint64_t Record::*number = nullptr;
  std::vector<std::string> Record::*list = nullptr;
};

#define TEXT(name) \
  Field { #name, &Record::name }
#define NUMBER(name) \
  Field { #name, nullptr, &Record::name }
#define LIST(name) \
  Field { #name, nullptr, nullptr, &Record::name }
constexpr std::array kFields{TEXT(event),   NUMBER(process), NUMBER(time),    NUMBER(gpu),   NUMBER(used),
                             NUMBER(size),  NUMBER(stack),   TEXT(kind),      NUMBER(id),    TEXT(call),
                             TEXT(error),   NUMBER(code),    NUMBER(version), NUMBER(pid),   TEXT(format),
                             TEXT(host),    TEXT(name),      TEXT(job),       TEXT(job_key), TEXT(uuid),
                             NUMBER(total), NUMBER(limit),   LIST(native),    LIST(python),  LIST(pids)};

constexpr std::uint32_t fields_named(std::initializer_list<std::string_view> names) {
  std::uint32_t mask = 0;
  for (const auto name : names)
    mask |= 1U << (std::ranges::find(kFields, name, &Field::name) - kFields.begin());
  return mask;
}

constexpr std::uint32_t kInEveryLine = fields_named({"event", "process", "time"});
constexpr std::array<std::pair<std::string_view, std::uint32_t>, 10> kEvents{
    {{"alloc", fields_named({"gpu", "used", "size", "stack", "kind", "id"})},
     {"free", fields_named({"gpu", "used", "id"})},
     {"usage", fields_named({"gpu", "used"})},
     {"refused", fields_named({"gpu", "used", "size", "stack", "call"})},
     {"failed", fields_named({"call", "error", "stack"})},
     {"stack", fields_named({"stack", "native", "python"})},
     {"gpu", fields_named({"gpu", "uuid", "total", "limit"})},
     {"members", fields_named({"gpu", "pids"})},
     {"start", fields_named({"format", "version", "pid", "host", "name", "job", "job_key"})},
     {"exit", 0}}};

// Fills a record straight from the parser's events, which is several times faster than building a document.
class Filler final : public Json::json_sax_t {
 public:
  explicit Filler(Record& record) : record_(record) {}

  bool key(string_t& name) override {
    if (depth_ != 1) return true;
    field_ = std::ranges::find(kFields, name, &Field::name);
    if (field_ != kFields.end()) seen_ |= 1U << (field_ - kFields.begin());
    return true;
  }
  bool number_unsigned(number_unsigned_t value) override {
    if (is_wanted() && field_->number != nullptr) return record_.*field_->number = value, true;
    return reject();
  }
  bool string(string_t& value) override {
    if (is_wanted() && field_->text != nullptr) return record_.*field_->text = value, true;
    if (is_wanted() && field_->list != nullptr && depth_ == 2)
      return (record_.*field_->list).push_back(value), true;
    return reject();
  }
  bool start_array(std::size_t /*size*/) override {
    if (++depth_ == 2 && is_wanted() && field_->list != nullptr) return (record_.*field_->list).clear(), true;
    return reject();
  }
  bool start_object(std::size_t /*size*/) override { return ++depth_ == 1 || reject(); }
  bool end_array() override { return --depth_, true; }
  bool end_object() override { return --depth_, true; }
  bool null() override { return reject(); }
  bool boolean(bool /*value*/) override { return reject(); }
  bool number_integer(number_integer_t /*value*/) override {
    return (is_wanted() && field_->name == "code") || reject();
  }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return reject(); }
  bool binary(binary_t& /*value*/) override { return reject(); }
  bool parse_error(std::size_t at, const std::string& /*token*/, const Json::exception& /*error*/) override {
    error_at = at;
    return false;
  }

  void check_complete() const {
    const auto* event =
        std::ranges::find(kEvents, record_.event, &std::pair<std::string_view, std::uint32_t>::first);
    const std::uint32_t missing = (kInEveryLine | (event != kEvents.end() ? event->second : 0)) & ~seen_;
    if (missing != 0)
      throw BadRecord(fmt::format("\"{}\" is missing; is this a gpuguard trace?",
                                  kFields[std::countr_zero(missing)].name));
    if (event == kEvents.end()) throw BadRecord(fmt::format("\"{:.40}\" is not an event", record_.event));
  }

  std::size_t error_at = 0;

 private:
  [[nodiscard]] bool is_wanted() const { return field_ != kFields.end(); }
  [[nodiscard]] bool reject() const {
    if (is_wanted()) throw BadRecord(fmt::format("\"{}\" has the wrong type", field_->name));
    return true;
  }

  Record& record_;
  const Field* field_ = kFields.end();
  std::uint32_t seen_ = 0;
  int depth_ = 0;
};

class Source {
 public:
  Source(const std::string& path, std::vector<char>& buffer)
      : path_(path), file_(path, std::ios::binary), buffer_(buffer) {
    if (std::filesystem::is_directory(path)) errno = EISDIR;
    if (!file_ || std::filesystem::is_directory(path))
      throw std::system_error(errno, std::generic_category(), "cannot read " + path);
  }

  // Returns false at the end.
  bool advance() {
    std::size_t cut_line = 0;
    while (const auto line = next_line()) {
      if (line->find_first_not_of(" \t\r") == std::string_view::npos) continue;
      const bool is_whole = parse(*line);
      // A line may be cut short where a run ended: at the end of the file, or before the next run's start.
      if (cut_line != 0 && !(is_whole && record.event == "start")) {
        line_number_ = cut_line;
        throw BadRecord(kNotJson);
      }
      if (is_whole) return true;
      cut_line = line_number_;
    }
    return false;
  }

  [[noreturn]] void fail(const BadRecord& problem) const {
    throw std::runtime_error(fmt::format("{}, line {}: {}", path_, line_number_, problem.what()));
  }

  Record record{};
  std::uint64_t bytes_read = 0;

 private:
  std::optional<std::string_view> next_line() {
    file_.getline(buffer_.data(), std::ssize(buffer_));
    if (file_.gcount() == 0) return std::nullopt;
    ++line_number_;
    if (file_.fail()) throw BadRecord("it is longer than 4 MiB; is this a gpuguard trace?");
    bytes_read += file_.gcount();
    return std::string_view(buffer_.data(), file_.gcount() - (file_.eof() ? 0 : 1));
  }

  // Returns false for a line that is sound as far as it goes.
  bool parse(std::string_view line) {
    Filler filler(record);
    if (!Json::sax_parse(line.data(), line.data() + line.size(), &filler)) {
      if (filler.error_at < line.size() || !line.starts_with('{')) throw BadRecord(kNotJson);
      return false;
    }
    filler.check_complete();
    return true;
  }

  std::string path_;
  std::ifstream file_;
  std::vector<char>& buffer_;
  std::size_t line_number_ = 0;
};

}  // namespace

void read_records(const std::vector<std::string>& paths, const std::function<void(const Record&)>& take,
                  const std::function<void(double)>& progress) {
  std::vector<char> buffer(kLongestLine);
  std::list<Source> sources;
  const auto is_later = [](const Source* a, const Source* b) { return a->record.time > b->record.time; };
  std::priority_queue<Source*, std::vector<Source*>, decltype(is_later)> waiting;
  std::uint64_t total = 1;
  Source* current = nullptr;
  try {
    for (const std::string& path : paths) {
      current = &sources.emplace_back(path, buffer);
      total += std::filesystem::is_regular_file(path) ? std::filesystem::file_size(path) : 0;
      if (current->advance()) waiting.push(current);
    }
    for (std::uint64_t count = 1; !waiting.empty(); ++count) {
      current = waiting.top();
      waiting.pop();
      take(current->record);
      if (current->advance()) waiting.push(current);
      if (count % 65536 != 0) continue;
      std::uint64_t done = 0;
      for (const Source& source : sources) done += source.bytes_read;
      progress(std::min(1.0, static_cast<double>(done) / static_cast<double>(total)));
    }
  } catch (const BadRecord& problem) {
    current->fail(problem);
  }
}

}  // namespace gpuguard::report
