#include <fmt/format.h>

#include "policy/base/text.h"
#include "policy/settings/settings.h"
#include "tools/cli/choose_cards.h"
#include "tools/cli/commands.h"
#include "tools/cli/installation.h"
#include "tools/cli/launch.h"
#include "tools/cli/new_job.h"
#include "tools/cli/preload_check.h"
#include "tools/cli/site_rules.h"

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
    Settings tried;
    apply_setting(setting.name, cleaned(value), tried);
    if (!tried.errors.empty() && !setting.bare_flag.empty())
      throw Failure(fmt::format("{}; if that is the command, put -- before it", tried.errors.front()));
    flags[std::string(setting.name)] = value;
  };
  const auto help = fmt::format("{}\n({}; default: {})", setting.help, setting.name, setting.when_unset);
  CLI::Option* option =
      run.add_option_function<std::string>(flag_for(setting), set, help)->option_text("VALUE");
  if (!setting.bare_flag.empty())
    option->expected(0, 1)->default_str(std::string(setting.bare_flag))->option_text("[VALUE]");
}

std::size_t parse_count(const std::string& typed) {
  const std::string digits(cleaned(typed));
  const std::size_t count = all_digits(digits) && digits.size() < 9 ? std::stoul(digits) : 0;
  if (count != 0) return count;
  throw Failure(
      fmt::format("--gpus \"{}\" is not a number of cards (example: --gpus 1); CUDA_VISIBLE_DEVICES says "
                  "which may be chosen",
                  typed));
}

}  // namespace

void add_run(CLI::App& app, const Tail& tail) {
  CLI::App* run =
      app.add_subcommand("run", "Run a command under gpuguard: gpuguard run [OPTIONS] -- COMMAND...");
  run->footer(
      "Example:\n  gpuguard run --limit 25% --growth -- python train.py\n  gpuguard run --gpus 1 --limit 8G "
      "--wait -- python train.py");
  const CLI::Option* gpus =
      run->add_option("--gpus")
          ->description(
              "Choose this many cards that have the limit free, or whole cards if there is no limit")
          ->option_text("N");
  const auto flags = std::make_shared<std::map<std::string, std::string>>();
  for (const Setting& setting : settings_table()) add_flag(*run, setting, *flags);
  const CLI::Option* simulate =
      run->add_flag("--simulate")->description("Use a simulated GPU, which runs no kernels");
  run->prefix_command();
  run->callback([run, flags, gpus, simulate, &tail] {
    auto command = command_of(*run, tail);
    if (command.empty())
      throw Failure("there is no command to run (example: gpuguard run --limit 8G -- python train.py)");
    const std::uint64_t since_ns = boot_time_ns();
    const std::size_t count = *gpus ? parse_count(gpus->as<std::string>()) : 0;
    std::optional<VisibleCards> cards;
    if (*gpus) cards.emplace(*simulate ? simulator_folder() : "");
    if (*gpus) flags->try_emplace("GPUGUARD_SCOPE", "job");
    NewJob job = begin_job(*flags, command.front());
    const Settings& settings = job.settings;
    if (settings.ceiling && settings.ceiling->is_set() && settings.limit.is_set() &&
        settings.log_level <= LogLevel::warn) {
      const auto say = [&](const MachineCards& machine) {
        say_if_below(settings.limit, settings.ceiling, machine.gauges());
      };
      cards ? say(*cards) : say(MachineCards(*simulate ? simulator_folder() : ""));
    }
    add_preload();
    check_preload(command.front());
    if (*simulate) use_simulator();
    if (cards) {
      check_is_runnable(command.front());
      choose_cards(job, *cards, count, since_ns);
      // The job has its room, and a process of it that waited for more could be waiting for itself.
      unsetenv("GPUGUARD_WAIT");
    }
    execute(std::move(command));
  });
}

}  // namespace gpuguard::cli
