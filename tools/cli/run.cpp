#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <cstring>

#include "policy/settings.h"
#include "policy/text.h"
#include "tools/cli/commands.h"
#include "tools/cli/installation.h"

namespace gpuguard::cli {
namespace {

// "--log-level" for GPUGUARD_LOG_LEVEL.
std::string flag_for(const Setting& setting) {
  std::string flag = "--" + lower_case(setting.name.substr(setting.name.find('_') + 1));
  std::ranges::replace(flag, '_', '-');
  return flag;
}

void add_flag(CLI::App& run, const Setting& setting) {
  const auto set = [&setting](const std::string& value) {
    // "--limit $UNSET" must not run with no limit.
    if (cleaned(value).empty())
      throw Failure(fmt::format("{} needs a value, such as {}", flag_for(setting), setting.example));
    setenv(std::string(setting.name).c_str(), value.c_str(), 1);
  };
  const auto help = fmt::format("{}\n({}; default: {})", setting.help, setting.name, setting.when_unset);
  CLI::Option* option =
      run.add_option_function<std::string>(flag_for(setting), set, help)->option_text("VALUE");
  if (setting.is_switch) option->expected(0, 1)->default_str("on")->option_text("[VALUE]");
}

void check_settings() {
  const Settings settings = read_settings(environ);
  if (!settings.errors.empty()) throw Failure(fmt::format("{}", fmt::join(settings.errors, "; ")));
}

enum class Place { first, last };

void add_to_list(const char* variable, const std::string& path, Place place) {
  // The loader would only warn, and the program would run with no limit.
  if (path.find_first_of(" :") != std::string::npos) {
    throw Failure(
        fmt::format("{} cannot hold \"{}\", which has a space or a colon; move gpuguard", variable, path));
  }
  const char* value = std::getenv(variable);
  std::string list = value != nullptr ? value : "";
  std::string separated = list;
  std::ranges::replace(separated, ' ', ':');
  if (place == Place::last && std::ranges::count(split(separated, ':'), path) > 0) return;
  if (list.empty()) {
    list = path;
  } else {
    list = place == Place::first ? path + ':' + list : list + ':' + path;
  }
  setenv(variable, list.c_str(), 1);
}

void use_simulator() {
  const auto folder = simulator_folder();
  add_to_list("LD_LIBRARY_PATH", folder, Place::first);
  // Frameworks find their own runtime by RPATH, which only a preload comes before.
  for (const char* runtime : {"libcudart.so.12", "libcudart.so.13"})
    add_to_list("LD_PRELOAD", folder / runtime, Place::last);
}

[[noreturn]] void execute(std::vector<std::string> command) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  execvp(arguments[0], arguments.data());
  const int error = errno;
  throw Failure(fmt::format("cannot run {}: {}", command[0], std::strerror(error)),
                error == ENOENT ? kNotFound : kCannotExecute);
}

}  // namespace

void add_run(CLI::App& app, const Tail& tail) {
  CLI::App* run =
      app.add_subcommand("run", "Run a command under gpuguard: gpuguard run [OPTIONS] -- COMMAND...");
  run->footer("Example:\n  gpuguard run --limit 25% --growth -- python train.py");
  for (const Setting& setting : settings_table()) add_flag(*run, setting);
  const CLI::Option* simulate =
      run->add_flag("--simulate")->description("Use a simulated GPU, which runs no kernels");
  run->prefix_command();
  run->callback([run, simulate, &tail] {
    auto command = command_of(*run, tail);
    if (command.empty())
      throw Failure("there is no command to run (example: gpuguard run --limit 8G -- python train.py)");
    check_settings();
    // Last, because ASan's runtime must stay first.
    add_to_list("LD_PRELOAD", library_path(), Place::last);
    if (*simulate) use_simulator();
    execute(std::move(command));
  });
}

}  // namespace gpuguard::cli
