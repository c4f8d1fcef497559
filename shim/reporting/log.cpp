#include "shim/reporting/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/sink.h>
#include <unistd.h>

#include <atomic>
#include <system_error>

#include "policy/base/uncancellable.h"
#include "shim/system/output.h"

namespace gpuguard {
namespace {

static_assert(static_cast<int>(LogLevel::warn) == spdlog::level::warn &&
              static_cast<int>(LogLevel::off) == spdlog::level::off);

std::string render(const Entry& event, LogFormat format) {
  return format == LogFormat::json ? render_json(event) : render_text(event);
}

// spdlog's own sinks go through stdio, whose buffers and locks belong to the program.
class OneWriteSink final : public spdlog::sinks::sink {
 public:
  explicit OneWriteSink(const Settings& settings)
      : path_(settings.log_file.empty() ? "" : expand_path(settings.log_file)),
        format_(settings.log_format) {}

  void log(const spdlog::details::log_msg& message) override {
    const std::string_view text(message.payload.data(), message.payload.size());
    if (!path_.empty()) {
      if (append_to_file(path_, text)) return;
      const std::string reason = std::generic_category().message(errno);
      if (!warned_.exchange(true)) {
        const auto warning =
            fmt::format("cannot write GPUGUARD_LOG_FILE {}: {}; logging here", path_, reason);
        write_whole(STDERR_FILENO, render({LogLevel::warn, "setting", warning}, format_));
      }
    }
    write_whole(STDERR_FILENO, text);
  }
  void flush() override {}
  void set_pattern(const std::string& /*pattern*/) override {}
  void set_formatter(std::unique_ptr<spdlog::formatter> /*formatter*/) override {}

 private:
  std::string path_;
  LogFormat format_;
  std::atomic<bool> warned_ = false;
};

// Logging must not change the call's result, or be where a thread is cancelled.
void without_escape(auto work) noexcept {
  const Uncancellable uncancellable;
  try {
    work();
  } catch (const std::exception&) {  // Out of host memory: the event is lost.
  }
}

}  // namespace

Log::Log(const Settings& settings)
    : level_(settings.log_level),
      format_(settings.log_format),
      logger_(std::make_shared<spdlog::logger>("gpuguard", std::make_shared<OneWriteSink>(settings))) {
  logger_->set_level(static_cast<spdlog::level::level_enum>(level_));
}

void Log::write(const Entry& event) noexcept {
  if (!shows(event.level)) return;
  without_escape([&] {
    logger_->log(static_cast<spdlog::level::level_enum>(event.level),
                 spdlog::string_view_t(render(event, format_)));
  });
}

void Log::say(LogLevel level, std::string_view name, std::string_view message) noexcept {
  without_escape([&] { write({level, name, std::string(message)}); });
}

void Log::say_once(LogLevel level, std::string_view name, std::string_view topic,
                   std::string_view message) noexcept {
  without_escape([&] {
    if (!folding_.lock()->is_first(fmt::format("{} {}", name, topic))) return;
    say(level, name, message);
  });
}

void Log::write_folded(LogLevel level, const std::string& topic, std::size_t detail,
                       const std::function<Entry()>& build) noexcept {
  if (!shows(level)) return;
  without_escape([&] {
    const auto folded = folding_.lock()->admit(topic, detail, Folding::Clock::now());
    if (!folded) return;
    if (*folded > 0) report_repeats(topic, *folded);
    write(build());
  });
}

void Log::report_folded() {
  // exit may be called from a signal handler that interrupted the holder.
  auto folding = folding_.try_lock();
  if (!folding) return;
  const auto counts = (*folding)->take_folded();
  folding.reset();
  for (const auto& [topic, count] : counts) report_repeats(topic, count);
}

void Log::report_repeats(const std::string& topic, std::size_t count) {
  write({.level = std::max(level_, LogLevel::warn),
         .name = "repeated",
         .message = fmt::format("{}, {} more {}", topic, count, count == 1 ? "time" : "times"),
         .fields = {{"count", std::uint64_t{count}}}});
}

}  // namespace gpuguard
