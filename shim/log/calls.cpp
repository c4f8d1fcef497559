#include "shim/log/calls.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "policy/text.h"
#include "policy/uncancellable.h"
#include "shim/explain/explain.h"
#include "shim/explain/loads.h"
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
    const std::string error = hook.role == Role::query ? "" : error_name(hook.api, real, code);
    return {.level = level,
            .name = name,
            .message = fmt::format("{}({}) {}: {} {}", hook.base, fmt::join(shown, ", "),
                                   hook.is_failure(code) ? "failed" : "returned", code, error),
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

diagnosis::Stage stage_of(const Hook& hook) {
  const std::string_view base = hook.base;
  if (hook.role == Role::code) return diagnosis::Stage::code;
  if (is_above_driver(hook.api)) return diagnosis::Stage::handle;
  if (base == "cuDeviceGet") return diagnosis::Stage::device;
  return contains(base, "Ctx") ? diagnosis::Stage::context : diagnosis::Stage::init;
}

diagnosis::Incident incident_of(const Call& call) {
  diagnosis::Incident incident;
  incident.stage = stage_of(call.hook);
  incident.call = call.hook.base;
  incident.code = call.code;
  if (call.hook.api == Api::driver) incident.driver_code = call.code;
  if (is_above_driver(call.hook.api)) incident.driver_code = inner_failures->last_code;
  if (call.hook.role == Role::startup) {
    incident.refusing_limit = own_refusal.limit;
    incident.awaited = own_refusal.awaited;
  }
  const auto parameters = split(call.hook.parameters, ' ');
  for (std::size_t i = 0; i < call.arguments.size(); ++i) {
    if (parameters[i] == "dev" || parameters[i] == "ordinal")
      incident.ordinal = static_cast<int>(std::data(call.arguments)[i].bits);
  }
  if (const auto request = call.hook.api == Api::cudnn ? failed_load("libcudnn_") : std::nullopt) {
    incident.missing_library = request->name;
    incident.loader_error = request->error;
  }
  return completed(incident);
}

// A handle cannot be made without a driver, and then the missing driver is the story.
diagnosis::Incident root_of(diagnosis::Incident incident) {
  const auto request = history().has_tried_init ? std::nullopt : failed_load("libcuda.so");
  if (!request || request->was_ever_loaded) return incident;
  incident.stage = diagnosis::Stage::loading;
  incident.missing_library = request->name;
  incident.loader_error = request->error;
  return incident;
}

void remember(const Call& call) {
  constexpr std::size_t kRemembered = 6;
  const std::pair entry(call.hook.base, call.code);
  const std::lock_guard lock(history().mutex);
  auto& calls = history().recent_calls;
  if (!calls.empty() && calls.back() == entry) return;
  if (calls.size() == kRemembered) calls.pop_front();
  calls.push_back(entry);
}

void hold_back(const Call& call, std::optional<HeldBack>& slot) {
  std::unique_lock lock(history().mutex);
  if (slot) return;
  lock.unlock();
  HeldBack held{call.failure(), incident_of(call)};
  watch_exit();
  lock.lock();
  slot = std::move(held);
}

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
    Event failure = call.failure();
    explain(failure, root_of(incident_of(call)));
    return failure;
  });
}

void handle_failure(const Call& call) {
  const Hook& hook = call.hook;
  if (inner_failures != nullptr && hook.api == Api::driver && hook.role != Role::release) {
    inner_failures->last_code = call.code;
    auto& events = inner_failures->events;
    if (events.size() == kMostInnerFailures) events.erase(events.begin());
    if (hook.role != Role::startup) events.push_back(call.failure());
  }
  // Frameworks do without NVML, and runtimes try code for other cards, so these two wait for the end.
  if (hook.role == Role::startup && hook.api == Api::nvml) {
    hold_back(call, history().nvml_failure);
  } else if (hook.role == Role::startup) {
    log_startup_failure(call);
  } else if (hook.role == Role::code &&
             (call.code == CUDA_ERROR_NO_BINARY_FOR_GPU || call.code == CUDA_ERROR_UNSUPPORTED_PTX_VERSION)) {
    hold_back(call, history().code_failure);
  }
}

}  // namespace

InnerFailures::InnerFailures() : outer_(std::exchange(inner_failures, this)) {}

InnerFailures::~InnerFailures() { inner_failures = outer_; }

void begin_startup_call() {
  if (inner_failures == nullptr) own_refusal = {};
}

void log_call(const Hook& hook, const void* real, int code,
              std::initializer_list<Argument> arguments) noexcept {
  const Call call{hook, real, code, arguments};
  const bool is_shown = session().log.shows(LogLevel::debug);
  const bool has_failed = hook.is_failure(code);
  std::optional<Uncancellable> uncancellable;
  if (is_shown || has_failed) uncancellable.emplace();
  try {
    if (is_shown) session().log.write(call.event(LogLevel::debug, "call"));
    if (hook.role == Role::startup) remember(call);
    if (hook.role == Role::code && code == 0)
      history().has_loaded_code.store(true, std::memory_order_relaxed);
    if (has_failed) handle_failure(call);
  } catch (const std::exception&) {  // Out of host memory: the caller still gets its code.
  }
}

}  // namespace gpuguard
