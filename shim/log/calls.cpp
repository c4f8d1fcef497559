#include "shim/log/calls.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "policy/text.h"
#include "shim/log/error_names.h"
#include "shim/session.h"

namespace gpuguard {
namespace {

constexpr std::size_t kMostInnerFailures = 3;

[[gnu::tls_model("initial-exec")]] constinit thread_local InnerFailures* inner_failures = nullptr;

std::string to_text(Argument argument) {
  if (argument.form == Argument::Form::pointer) return fmt::format("{:#x}", argument.bits);
  if (argument.form == Argument::Form::unsigned_number) return std::to_string(argument.bits);
  return std::to_string(static_cast<std::int64_t>(argument.bits));
}

struct Call {
  const Hook& hook;
  const void* real;
  int code;
  std::initializer_list<Argument> arguments;

  [[nodiscard]] Event event(LogLevel level, std::string_view name) const {
    const auto parameters = split(hook.parameters, ' ');
    Labelled values;
    std::vector<std::string> shown;
    for (const Argument argument : arguments) {
      const auto& [parameter, value] = values.emplace_back(parameters.at(values.size()), to_text(argument));
      shown.push_back(fmt::format("{}={}", parameter, value));
    }
    const std::string error = error_name(hook.api, real, code);
    return {.level = level,
            .name = name,
            .message = fmt::format("{}({}) {}: {} {}", hook.base, fmt::join(shown, ", "),
                                   code == 0 ? "returned" : "failed", code, error),
            .fields = {{"call", hook.base},
                       {"symbol", hook.symbol},
                       {"args", values},
                       {"code", std::int64_t{code}},
                       {"error", error}}};
  }

  [[nodiscard]] Event failure() const {
    Event failed = event(LogLevel::error, "failed");
    failed.stack = Stack::capture();
    return failed;
  }

  // Pointers differ from call to call, and would make every failure look new.
  [[nodiscard]] std::size_t detail() const {
    std::size_t hash = 0;
    for (const Argument argument : arguments) {
      if (argument.form != Argument::Form::pointer) hash = hash * 31 + argument.bits;
    }
    return hash;
  }
};

void log_startup_failure(const Call& call) {
  Log& log = session().log;
  const auto topic = fmt::format("{} failed with {}", call.hook.base, call.code);
  log.write_folded(LogLevel::error, topic, call.detail(), [&] {
    if (is_above_driver(call.hook.api)) {
      for (Event& inner : inner_failures->events) {
        inner.message += fmt::format(", inside {}", call.hook.base);
        log.write(inner);
      }
    }
    return call.failure();
  });
}

}  // namespace

InnerFailures::InnerFailures() : outer_(std::exchange(inner_failures, this)) {}

InnerFailures::~InnerFailures() { inner_failures = outer_; }

void log_call(const Hook& hook, const void* real, int code,
              std::initializer_list<Argument> arguments) noexcept {
  const Call call{hook, real, code, arguments};
  try {
    if (session().log.shows(LogLevel::debug)) session().log.write(call.event(LogLevel::debug, "call"));
    if (code == 0) return;
    if (hook.role == Role::startup) {
      log_startup_failure(call);
    } else if (inner_failures != nullptr && hook.api == Api::driver) {
      auto& events = inner_failures->events;
      if (events.size() == kMostInnerFailures) events.erase(events.begin());
      events.push_back(call.failure());
    }
  } catch (const std::exception&) {  // Out of host memory: the caller still gets its code.
  }
}

}  // namespace gpuguard
