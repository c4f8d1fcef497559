#include "policy/queue/lookout.h"

#include "policy/queue/rooms.h"

namespace gpuguard::queue {
namespace {

// How often a watcher sees whether a board has changed. A death wakes it at once.
constexpr std::uint64_t kTickNs = 10 * kMillisecondNs;
// Nothing announces that a waiter was stopped, or that an outsider has freed some memory.
constexpr std::uint64_t kLookEveryNs = 250 * kMillisecondNs;
// Those two times hold for up to this many watchers, and grow with more.
constexpr std::size_t kBriskWatchers = 2;
constexpr std::size_t kMostSlowing = 8;
// A waiter on a busy machine may be this late, and keep its place.
constexpr std::uint64_t kLatenessNs = 3 * kSecondNs;
// The others doze for so long that, however many they are, about one wakes in this time.
constexpr std::uint64_t kBetweenDozersNs = 4 * kMillisecondNs;
constexpr std::uint64_t kShortestDozeNs = 100 * kMillisecondNs;
constexpr std::uint64_t kLongestDozeNs = kLongestLeaseNs - 2 * kLatenessNs;

Key group_of(const Waiting& job) {
  Key group = job.request.job.outer;
  for (const Option& option : job.options) group += option.card * (option.card >> 32 | 1);
  return group;
}

std::size_t slowing_for(const Picture& picture) {
  std::set<std::pair<int, Key>> groups;
  for (const Waiting& job : picture.line) groups.emplace(job.user.board, group_of(job));
  return std::min((groups.size() + kBriskWatchers - 1) / kBriskWatchers, kMostSlowing);
}

// The first of this user's waiters that `is_wanted` accepts, and that is neither stopped nor dead.
const Waiting* first_of(const Scene& scene, const Board& board, auto is_wanted) {
  const auto found = std::ranges::find_if(scene.picture.line, [&](const Waiting& job) {
    return job.user.board == board.user().board && is_wanted(job) &&
           (&job == &scene.own() || board.is_present(job.process));
  });
  return found != scene.picture.line.end() ? &*found : nullptr;
}

}  // namespace

std::uint64_t Lookout::lease_for(std::uint64_t sleep_ns) { return boot_time_ns() + sleep_ns + kLatenessNs; }

void Lookout::begin_look(RowId ticket) {
  wakes_seen_ = atomically(board_->tickets[ticket].wakes);
  changes_seen_ = boards_.changes();
}

void Lookout::wake(const Waiting* job) const {
  if (job != nullptr) queue::wake(board_->tickets[job->row].wakes);
}

bool Lookout::is_watched() const {
  return atomically(watch().group) == group_ && atomically(watch().until_ns) > boot_time_ns();
}

void Lookout::share_out_duties(const Scene& scene) {
  const Waiting& own = scene.own();
  group_ = group_of(own) + board_->tickets[own.row].state_folder;
  const Waiting* watcher = first_of(
      scene, board_, [&, group = group_of(own)](const Waiting& job) { return group_of(job) == group; });
  if (watcher != &own && (is_watcher_ || !is_watched())) wake(watcher);
  // A job that holds a card may have to give way, which nobody else can do for it.
  is_watcher_ = watcher == &own || Rooms(scene.picture.claims).holds_a_card(own);
  const auto shares_terminal = [&](const Waiting& job) { return job.terminal == own.terminal; };
  const Waiting* drawer = own.terminal != 0 ? first_of(scene, board_, shares_terminal) : nullptr;
  if (draws_ && drawer != &own) wake(drawer);
  draws_ = drawer == &own;
  for (std::size_t place = 0; place < scene.turns.size(); ++place) {
    const Waiting& job = scene.picture.line[place];
    if (scene.turns[place].obstacle == Obstacle::none && job.user.board == own.user.board) wake(&job);
  }
}

void Lookout::hand_over(const Scene& scene) const {
  if (scene.picture.line.empty()) return;
  const Waiting& own = scene.own();
  wake(first_of(scene, board_, [&, group = group_of(own)](const Waiting& job) {
    return &job != &own && group_of(job) == group;
  }));
  if (draws_)
    wake(first_of(scene, board_,
                  [&](const Waiting& job) { return &job != &own && job.terminal == own.terminal; }));
}

void Lookout::watch_for_room(const Scene& scene, std::uint64_t deadline_ns) {
  std::vector<int> pids = scene.picture.pids;
  for (const Option& option : scene.own().options) {
    if (scene.state_of(option.card).outside == 0) continue;
    for (const ProcessUse& process : survey_.outsiders_on(option.card, scene.picture))
      pids.push_back(static_cast<int>(process.pid));
  }
  sleeper_.watch(pids);
  if (std::exchange(pids_seen_, pids) != pids) unsettled_until_ns_ = boot_time_ns() + kSettlingNs;
  const bool has_outsiders = std::ranges::any_of(scene.cards, &CardState::outside);
  const std::size_t slowing = slowing_for(scene.picture);
  deadline_ns = std::min(deadline_ns, boot_time_ns() + kLookEveryNs * slowing);
  atomically(watch().group) = group_;
  atomically(watch().waiters) = scene.picture.line.size();
  atomically(watch().until_ns) = deadline_ns + kLookEveryNs;
  for (std::uint64_t now_ns = boot_time_ns(); now_ns < deadline_ns; now_ns = boot_time_ns()) {
    if (sleeper_.sleep_until_an_end(std::min(kTickNs * slowing, deadline_ns - now_ns))) {
      unsettled_until_ns_ = boot_time_ns() + kSettlingNs;
      return;
    }
    if (sleeper_.is_interrupted() || boards_.changes() != changes_seen_ ||
        (has_outsiders && now_ns < unsettled_until_ns_ && survey_.has_changed()))
      return;
  }
}

void Lookout::doze(RowId row, std::uint64_t deadline_ns) {
  Ticket& ticket = board_->tickets[row];
  sleeper_.watch({});
  do {
    const std::uint64_t waiters = std::min<std::uint64_t>(atomically(watch().waiters), UINT32_MAX);
    const std::uint64_t doze_ns =
        std::min(minus(deadline_ns, boot_time_ns()),
                 std::clamp(waiters * kBetweenDozersNs, kShortestDozeNs, kLongestDozeNs));
    atomically(ticket.lease_ns) = lease_for(doze_ns);
    sleeper_.sleep_on(ticket.wakes, wakes_seen_, doze_ns);
  } while (!sleeper_.is_interrupted() && atomically(ticket.wakes) == wakes_seen_ &&
           board_->tickets.holds(row) && is_watched() && boot_time_ns() < deadline_ns);
}

bool Lookout::sleep(const Scene& scene, std::uint64_t deadline_ns) {
  if (draws_) deadline_ns = std::min(deadline_ns, boot_time_ns() + kSecondNs);
  is_watcher_ ? watch_for_room(scene, deadline_ns) : doze(scene.own().row, deadline_ns);
  return !sleeper_.is_interrupted();
}

}  // namespace gpuguard::queue
