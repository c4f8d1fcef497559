#include "policy/job.h"

#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>

#include "policy/files.h"
#include "policy/text.h"

namespace gpuguard {
namespace {

// A shell's marker has this in place of a label, followed by its process group.
constexpr std::string_view kCut = "/";

std::string_view program_name(const Launch& launch) {
  std::string_view name = launch.arguments.empty() ? "" : launch.arguments[0];
  name = file_name(name);
  if (name.starts_with('-')) name.remove_prefix(1);  // a login shell
  return name.substr(0, 24);
}

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, name) > 0;
}

bool is_interactive_shell(const Launch& launch) {
  if (!is_one_of(program_name(launch),
                 {"bash", "sh", "dash", "ash", "zsh", "fish", "ksh", "mksh", "tcsh", "csh", "nu"}))
    return false;
  bool is_forced = false;
  for (std::size_t i = 1; i < launch.arguments.size(); ++i) {
    const std::string_view word = launch.arguments[i];
    const bool has_letters = !word.starts_with("--");
    if (!word.starts_with('-') && !word.starts_with('+')) return false;  // a script
    if (word == "--command" || (has_letters && contains(word, "c"))) return false;
    is_forced = is_forced || word == "--interactive" || (has_letters && contains(word, "i"));
    if (is_one_of(word, {"--rcfile", "--init-file", "--init-command", "-C", "-o", "+o", "-O", "+O"})) ++i;
  }
  return is_forced || launch.is_input_a_terminal();
}

bool starts_jobs(const Launch& launch) {
  return is_one_of(program_name(launch), {"tmux", "screen", "SCREEN", "zellij"}) ||
         is_interactive_shell(launch);
}

struct Marker {
  explicit Marker(std::string_view text) {
    for (std::string_view* part : {&uid, &token}) {
      *part = text.substr(0, text.find(':'));
      text.remove_prefix(std::min(text.size(), part->size() + 1));
    }
    label = text;
  }

  std::string_view uid;
  std::string_view token;
  std::string_view label;
};

}  // namespace

std::string tree_marker(std::string_view inherited, const Launch& launch) {
  const auto own_token = [&] { return fmt::format("{:x}.{:x}", launch.pid, launch.clock_ns); };
  if (starts_jobs(launch))
    return fmt::format("{}:{}:{}{}", launch.uid, own_token(), kCut, launch.process_group);

  const Marker parent(inherited);
  const bool is_ours = parent.uid == std::to_string(launch.uid) && !parent.label.empty();
  if (is_ours && !parent.label.starts_with(kCut)) return std::string(inherited);
  // A shell with job control gives each typed command, pipelines too, a process group of its own.
  if (is_ours && parent.label.substr(kCut.size()) != std::to_string(launch.process_group)) {
    return fmt::format("{}:{}.{:x}:{}-{}", launch.uid, parent.token, launch.process_group,
                       program_name(launch), launch.process_group);
  }
  return fmt::format("{}:{}:{}-{}", launch.uid, own_token(), program_name(launch), launch.pid);
}

JobName job_of(const Settings& settings, std::string_view marker, std::string_view process) {
  if (settings.scope == Scope::user) return {"user", "user"};
  // A pod's containers share /dev/shm, but not their mounts.
  if (struct stat mounts{}; settings.scope == Scope::container) {
    stat("/proc/self/ns/mnt", &mounts);
    return {fmt::format("container {}", mounts.st_ino), "container"};
  }
  if (settings.scope == Scope::job && !settings.job.empty()) return {"named " + settings.job, settings.job};
  const Marker tree(marker);
  const bool is_in_tree =
      settings.scope == Scope::job && !tree.label.empty() && !tree.label.starts_with(kCut);
  const Marker own = is_in_tree ? tree : Marker(process);
  return {fmt::format("{} {}", is_in_tree ? "tree" : "process", own.token), std::string(own.label)};
}

}  // namespace gpuguard
