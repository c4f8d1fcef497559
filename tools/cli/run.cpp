#include <fmt/format.h>

#include "policy/base/text.h"
#include "policy/settings/settings.h"
#include "tools/cli/commands.h"
#include "tools/cli/launch.h"
#include "tools/cli/new_job.h"
#include "tools/cli/preload_check.h"

namespace gpuguard::cli {
namespace {

// "--log-level" for GPUGUARD_LOG_LEVEL.
std::string flag_for(const Setting& setting) {
  std::string flag = "--" + lower_case(setting.name.substr(setting.name.find('_') + 1));
  std::ranges::replace(flag, '_', '-');
  return flag;
}

void add_flag(CLI::App& run, const Setting& setting, std::map<std::string, std::string>& flags) {
  const auto set = [&setting, &flags](const std::string& value) {
    // "--limit $UNSET" must not run with no limit.
    if (cleaned(value).empty())
      throw Failure(fmt::format("{} needs a value, such as {}", flag_for(setting), setting.example));
    flags[std::string(setting.name)] = value;
  };
  const auto help = fmt::format("{}\n({}; default: {})", setting.help, setting.name, setting.when_unset);
  CLI::Option* option =
      run.add_option_function<std::string>(flag_for(setting), set, help)->option_text("VALUE");
  if (setting.is_switch) option->expected(0, 1)->default_str("on")->option_text("[VALUE]");
}

}  // namespace

void add_run(CLI::App& app, const Tail& tail) {
  CLI::App* run =
      app.add_subcommand("run", "Run a command under gpuguard: gpuguard run [OPTIONS] -- COMMAND...");
  run->footer("Example:\n  gpuguard run --limit 25% --growth -- python train.py");
  const auto flags = std::make_shared<std::map<std::string, std::string>>();
  for (const Setting& setting : settings_table()) add_flag(*run, setting, *flags);
  const CLI::Option* simulate =
      run->add_flag("--simulate")->description("Use a simulated GPU, which runs no kernels");
  run->prefix_command();
  run->callback([run, flags, simulate, &tail] {
    auto command = command_of(*run, tail);
    if (command.empty())
      throw Failure("there is no command to run (example: gpuguard run --limit 8G -- python train.py)");
    begin_job(*flags, command.front());
    add_preload();
    check_preload(command.front());
    if (*simulate) use_simulator();
    execute(std::move(command));
  });
}

}  // namespace gpuguard::cli
