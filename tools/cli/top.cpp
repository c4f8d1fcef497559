#include <dlfcn.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#include <csignal>

#include "diagnosis/probes/probes.h"
#include "policy/accounts/chain.h"
#include "policy/base/glibc.h"
#include "policy/base/text.h"
#include "tools/cli/commands.h"
#include "tools/cli/jobs.h"
#include "tools/cli/terminal.h"

namespace gpuguard::cli {
namespace {

using Lines = std::vector<std::string>;

constexpr std::size_t kBarWidth = 16;
constexpr std::size_t kMostProcesses = 4;

std::string bar(Bytes used, Bytes peak, Bytes whole) {
  const auto cells = [&](Bytes size) {
    return std::min<std::size_t>(kBarWidth, round_up(times(size, kBarWidth), whole) / whole);
  };
  if (whole == 0) return fmt::format("[{:{}}]", "", kBarWidth);
  const Colour colour = used > whole / 10 * 9  ? Colour::red
                        : used > whole / 4 * 3 ? Colour::yellow
                                               : Colour::green;
  return fmt::format("[{}{:<{}}]", coloured(colour, std::string(cells(used), '#')),
                     std::string(minus(cells(peak), cells(used)), '-'), kBarWidth - cells(used));
}

std::string row(const std::string& name, const std::string& gauge, const auto&... figures) {
  return fmt::format("{:<22.22} {:<18} {:>9} {:>9} {:>9} {:>7}", printable(name), gauge, figures...);
}

void add_job(Lines& lines, const ledger::Usage& account) {
  const std::string owner = account.uid == geteuid() ? "" : owner_of(account) + '/';
  lines.push_back(row(
      "  " + owner + account.job, bar(account.used, account.peak, std::min(account.limit, account.total)),
      format_bytes(account.used), format_bytes(account.peak), limit_text(account.limit), account.refusals));
  if (is_sites_label(account.job)) return;  // Its processes stand under their jobs.
  for (std::size_t i = 0; i < std::min(account.holders.size(), kMostProcesses); ++i) {
    const auto& holder = account.holders[i];
    lines.push_back(
        row(fmt::format("    {} {}", holder.pid, holder.name), "", format_bytes(holder.used), "", "", ""));
  }
  if (account.holders.size() > kMostProcesses)
    lines.push_back(fmt::format("    and {} more", account.holders.size() - kMostProcesses));
}

// Jobs may be on cards that NVML cannot show: a Jetson's, or a MIG instance.
std::vector<diagnosis::NvmlCard> cards_with(const std::vector<ledger::Usage>& accounts) {
  // Should this command be preloaded itself, it must still see the real card.
  auto cards = diagnosis::probe_nvml({dlopen, glibc_dlsym(), dlerror}).cards;
  for (const auto& account : accounts) {
    if (std::ranges::count(cards, account.uuid, &diagnosis::NvmlCard::uuid) == 0)
      cards.emplace_back().uuid = account.uuid;
  }
  return cards;
}

Lines picture() {
  auto accounts = running_jobs();
  const auto waiting = take_waiting_jobs(accounts);
  std::erase_if(accounts, [](const ledger::Usage& usage) { return !usage.has_card(); });
  Lines lines{coloured(Colour::bold, row("GPU / JOB / PROCESS", "", "USED", "PEAK", "LIMIT", "REFUSED"))};
  for (const auto& card : cards_with(accounts)) {
    const Bytes used = card.memory ? minus(card.memory->total, card.memory->free + card.reserved) : 0;
    const Bytes total = card.memory ? minus(card.memory->total, card.reserved) : 0;
    lines.push_back(coloured(Colour::bold, printable(fmt::format("{:.12} {}", card.uuid, card.name))));
    if (card.memory)
      lines.push_back(
          row("  whole card", bar(used, 0, total), format_bytes(used), "", format_bytes(total), ""));
    Bytes in_jobs = 0;
    for (const auto& account : accounts) {
      if (account.uuid != card.uuid) continue;
      add_job(lines, account);
      if (!is_sites_label(account.job) && account.outer_job.empty()) in_jobs += account.used;
    }
    const Bytes outside = minus(used, in_jobs);
    if (card.memory)
      lines.push_back(row(geteuid() == 0 ? "  outside gpuguard" : "  outside your jobs",
                          bar(outside, 0, total), format_bytes(outside), "", "", ""));
  }
  if (lines.size() == 1) lines.emplace_back("No GPU and no job.");
  if (!waiting.empty()) lines.emplace_back();
  std::ranges::move(queue_table(waiting), std::back_inserter(lines));
  for (std::string& line : lines) line.erase(line.find_last_not_of(' ') + 1);
  return lines;
}

volatile std::sig_atomic_t is_asked_to_stop = 0;

// The alternate screen, with keys read one at a time.
class FullScreen {
 public:
  FullScreen() {
    tcgetattr(STDIN_FILENO, &before_);
    termios keys = before_;
    keys.c_lflag &= ~static_cast<tcflag_t>(ICANON | ECHO);
    keys.c_cc[VSUSP] = _POSIX_VDISABLE;
    tcsetattr(STDIN_FILENO, TCSANOW, &keys);
    for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGQUIT})
      std::signal(signal, [](int) { is_asked_to_stop = 1; });
    std::signal(SIGWINCH, [](int) {});
    std::fputs("\x1b[?1049h\x1b[?25l\x1b[?7l", stdout);
  }
  FullScreen(const FullScreen&) = delete;
  FullScreen& operator=(const FullScreen&) = delete;
  ~FullScreen() {
    std::fputs("\x1b[?7h\x1b[?25h\x1b[?1049l", stdout);
    tcsetattr(STDIN_FILENO, TCSANOW, &before_);
  }

 private:
  termios before_{};
};

void draw(Lines lines) {
  winsize size{};
  const std::size_t room =
      ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_row > 2 ? size.ws_row - 1 : 23;
  const std::string footer = lines.size() > room ? "q quits; gpuguard ps lists the jobs that do not fit here"
                                                 : "q quits; # is in use, - is the peak";
  lines.resize(room);
  std::string screen = "\x1b[H";
  for (const std::string& line : lines) screen += line + "\x1b[K\n";
  fmt::print("{}{}\x1b[K", screen, footer);
  std::fflush(stdout);
}

void watch() {
  const FullScreen screen;
  while (is_asked_to_stop == 0) {
    draw(picture());
    pollfd input{STDIN_FILENO, POLLIN, 0};
    char key = 0;
    if (poll(&input, 1, 1000) > 0 && (read(STDIN_FILENO, &key, 1) <= 0 || key == 'q')) return;
  }
}

}  // namespace

void add_top(CLI::App& app) {
  CLI::App* top = app.add_subcommand("top", "Show cards, jobs and processes, live");
  top->footer("Example:\n  gpuguard top");
  const CLI::Option* once = top->add_flag("--once")->description("Print one picture, as it does when piped");
  top->callback([once] {
    if (!*once && isatty(STDOUT_FILENO) != 0 && isatty(STDIN_FILENO) != 0) return watch();
    for (const std::string& line : picture()) fmt::print("{}\n", line);
  });
}

}  // namespace gpuguard::cli
