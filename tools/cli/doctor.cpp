// Runs a program under the library, and presents what the library found beside the machine's main facts.
#include <dlfcn.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <thread>

#include "diagnosis/diagnose.h"
#include "policy/base/text.h"
#include "tools/cli/commands.h"
#include "tools/cli/launch.h"
#include "tools/cli/site_rules.h"
#include "tools/cli/terminal.h"

namespace gpuguard::cli {
namespace {

using Json = nlohmann::ordered_json;
using std::filesystem::path;

struct Options {
  bool as_json = false;
  int timeout_seconds = 30;
};

class ScratchFolder {
 public:
  ScratchFolder() {
    if (mkdtemp(name_.data()) == nullptr)
      throw std::system_error(errno, std::generic_category(), "cannot make " + name_);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(name_, ignored);
  }

  path operator/(const char* file) const { return path(name_) / file; }

 private:
  std::string name_ = std::filesystem::temp_directory_path() / "gpuguard-doctor-XXXXXX";
};

// Returns how the program ended, or "" if it succeeded. `output` takes its stdout.
std::string run_to_its_end(const Tail& command, int output, std::optional<int> timeout_seconds) {
  const pid_t child = fork();
  if (child < 0) throw std::system_error(errno, std::generic_category(), "cannot start a process");
  if (child == 0) {
    dup2(output, STDOUT_FILENO);
    try {
      execute(command);
    } catch (const Failure& failure) {
      fmt::print(stderr, "gpuguard: {}\n", printable(failure.what()));
      _exit(failure.status);
    }
  }
  std::signal(SIGINT, SIG_IGN);  // Ctrl-C ends the program, and the report follows.
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(timeout_seconds.value_or(0));
  int status = 0;
  while (waitpid(child, &status, timeout_seconds ? WNOHANG : 0) == 0) {
    if (std::chrono::steady_clock::now() > deadline) {
      kill(child, SIGKILL);
      return fmt::format("no answer in {} s", timeout_seconds.value_or(0));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  if (WIFSIGNALED(status)) return fmt::format("killed by signal {}", WTERMSIG(status));
  return WEXITSTATUS(status) == 0 ? "" : fmt::format("exit status {}", WEXITSTATUS(status));
}

Json check(const std::string& name, const std::string& state, const std::string& detail) {
  return {{"name", name}, {"state", state}, {"detail", detail}};
}

Json run_trial(const ScratchFolder& scratch, int timeout_seconds) {
  const int output = open((scratch / "steps").c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  const std::string ending =
      run_to_its_end({std::filesystem::read_symlink("/proc/self/exe"), "trial"}, output, timeout_seconds);
  close(output);
  Json checks = Json::array();
  std::ifstream steps(scratch / "steps");
  for (std::string name, state, detail;
       std::getline(steps, name, '\t') && std::getline(steps, state, '\t') && std::getline(steps, detail);) {
    if (!checks.empty() && checks.back()["name"] == name) checks.erase(checks.size() - 1);
    checks.push_back(state == "hung" ? check(name, "failed", ending) : check(name, state, detail));
  }
  if (checks.empty()) checks.push_back(check("driver", "failed", ending));
  return checks;
}

diagnosis::Finding finding_in(const Json& fields) {
  return diagnosis::Finding::from_fields([&](const char* name) { return fields.value(name, ""); });
}

void add_finding(Json& findings, const diagnosis::Finding& found) {
  if (std::ranges::any_of(findings, [&](const Json& known) { return known["cause"] == found.cause; })) return;
  Json& fields = findings.emplace_back();
  for (const auto& [name, text] : found.fields()) fields[name] = without_home(text);
}

void read_log(const path& log, bool is_trial, Json& report) {
  std::ifstream lines(log);
  for (std::string line; std::getline(lines, line);) {
    const Json event = Json::parse(line, nullptr, false);
    if (!event.is_object()) continue;
    const std::string name = event.value("event", "");
    // The trial only looks for cuDNN, and a machine need not have one.
    const bool is_only_a_search =
        is_trial && report["checks"].back()["state"] == "absent" && contains(line, "libcudnn.so");
    if (is_only_a_search) continue;
    if (name == "diagnosis") add_finding(report["findings"], finding_in(event));
    if (name == "failed" || name == "problem" || name == "refused")
      report["failures"].push_back(without_home(event.value("message", "")));
    if (is_trial && name == "refused" && report["findings"].empty()) {
      const bool is_sites = is_sites_label(event.value("account", ""));
      add_finding(report["findings"], {"limit-too-small", true, event.value("message", ""),
                                       is_sites ? diagnosis::kAskForHigherCeiling : "raise GPUGUARD_LIMIT"});
    }
  }
}

// Root is exempt, and so would not meet what stops everyone else.
void examine_site(Json& report) {
  if (!has_site_file()) return;
  const auto errors = errors_for_everyone(read_site(), kSiteFile);
  report["facts"]["site"] =
      errors.empty() ? own_ceiling_in_words() : fmt::format("{} is not valid", kSiteFile);
  if (errors.empty()) return;
  add_finding(
      report["findings"],
      {"bad-setting", true, "gpuguard stops CUDA for everyone who is not exempt, since " + errors.front(),
       diagnosis::kMendSiteFile});
}

Json examine(const Tail& command, const Options& options) {
  const ScratchFolder scratch;
  add_preload();
  setenv("GPUGUARD_LOG_FILE", (scratch / "log").c_str(), 1);
  setenv("GPUGUARD_LOG_FORMAT", "json", 1);
  setenv("GPUGUARD_LOG_LEVEL", "info", 1);

  Json report{{"findings", Json::array()},
              {"checks", Json::array()},
              {"failures", Json::array()},
              {"facts", Json::object()}};
  if (command.empty()) {
    report["checks"] = run_trial(scratch, options.timeout_seconds);
  } else {
    const std::string ending =
        run_to_its_end(command, options.as_json ? STDERR_FILENO : STDOUT_FILENO, std::nullopt);
    report["checks"].push_back(check("program", ending.empty() ? "ok" : "failed", ending));
  }
  read_log(scratch / "log", command.empty(), report);

  // The library says nothing of a hang, or of an allocation that fails outside any start-up call.
  const Json& last = report["checks"].back();
  const bool is_unexplained = command.empty() && last["state"] == "failed" && report["findings"].empty();
  diagnosis::Incident incident;
  if (is_unexplained)
    incident.stage = last["name"] == "memory" ? diagnosis::Stage::memory : diagnosis::Stage::init;
  if (is_unexplained && last["detail"] == "code 2") incident.driver_code = 2;
  incident.loads_libcuda = true;
  const auto diagnosis = diagnosis::diagnose(incident, {dlopen, dlsym, dlerror});
  for (const auto& [label, value] : diagnosis.facts) report["facts"][label] = without_home(value);
  examine_site(report);
  if (is_unexplained)
    add_finding(report["findings"],
                diagnosis.findings.empty() ? unknown_cause(incident, diagnosis) : diagnosis.findings[0]);
  return report;
}

void print_row(const std::string& mark, const std::string& label, const std::string& text) {
  fmt::print("{} {:<8} {}\n", mark, label, printable(text));
}

void print(const Json& report, bool is_healthy) {
  constexpr std::size_t kMostShown = 3;
  for (const auto& [label, value] : report["facts"].items()) print_row("    ", label, value);
  for (const Json& one : report["checks"]) {
    const std::string state = one["state"];
    print_row(state == "ok"       ? coloured(Colour::green, " ok ")
              : state == "failed" ? coloured(Colour::red, "FAIL")
                                  : " -- ",
              one["name"], one["detail"]);
  }
  fmt::print("\n");
  for (std::size_t i = 0; i < std::min(report["failures"].size(), kMostShown); ++i) {
    fmt::print("{}\n", printable(report["failures"][i].get<std::string>()));
  }
  for (const Json& finding : report["findings"]) {
    for (const auto& [label, note] : finding_in(finding).notes())
      fmt::print("  {}{:{}}{}\n", coloured(Colour::bold, label + ':'), "", 7 - label.size(), printable(note));
  }
  if (report["findings"].empty())
    fmt::print("{}\n", is_healthy ? "No fault found." : "The program failed, but no CUDA start-up call did.");
}

}  // namespace

void add_doctor(CLI::App& app, const Tail& tail) {
  CLI::App* doctor =
      app.add_subcommand("doctor", "Check this machine, or run a command and explain its failure");
  doctor->footer("Example:\n  gpuguard doctor\n  gpuguard doctor -- python train.py");
  const auto options = std::make_shared<Options>();
  doctor->add_flag("--json", options->as_json, "Print JSON");
  doctor
      ->add_option("--timeout", options->timeout_seconds,
                   "Seconds to wait for the machine's check (default: 30)")
      ->check(CLI::PositiveNumber);
  doctor->prefix_command();
  doctor->callback([doctor, options, &tail] {
    const Json report = examine(command_of(*doctor, tail), *options);
    const bool is_healthy = report["findings"].empty() && report["checks"].back()["state"] != "failed";
    if (options->as_json) {
      fmt::print("{}\n", report.dump(2, ' ', true, Json::error_handler_t::replace));
    } else {
      print(report, is_healthy);
    }
    if (!is_healthy) throw CLI::RuntimeError(1);
  });
}

}  // namespace gpuguard::cli
