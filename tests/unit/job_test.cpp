#include "policy/job.h"

#include <gmock/gmock.h>

#include <barrier>
#include <filesystem>
#include <thread>

#include "policy/duration.h"
#include "policy/ledger/share.h"
#include "policy/text.h"

namespace gpuguard {
namespace {

using namespace std::chrono_literals;

TEST(Duration, ReadsATimeHoweverItIsTyped) {
  for (const char* typed :
       {"90m", "90 min", "1.5h", "1h30m", "1 hour 30 minutes", "5400", "5400S", "'90m'\r"}) {
    EXPECT_EQ(parse_duration(typed), 90min) << typed;
  }
  for (const char* typed : {"-1m", "soon", "10 x", "1h30", "1,5h", "1:30", "9999999999999999999999999d"}) {
    EXPECT_THROW(parse_duration(typed), BadValue) << typed;
  }
}

std::string marker(const std::string& inherited, std::vector<std::string> words, int pid, int group,
                   unsigned uid = 1000) {
  std::vector<char*> arguments;
  arguments.reserve(words.size());
  for (std::string& word : words) arguments.push_back(word.data());
  return tree_marker(inherited, {arguments, uid, pid, group, 77, [] { return true; }});
}

std::string key(const std::string& of_marker) { return job_of({}, of_marker, "1000:own:own").key; }

TEST(Job, ChildrenAndScriptsStayInTheTree) {
  const std::string root = marker("", {"/usr/bin/python", "train.py"}, 10, 10);
  EXPECT_EQ(job_of({}, root, "").label, "python-10");
  for (const auto& command : std::vector<std::vector<std::string>>{
           {"python"}, {"bash", "run.sh"}, {"sh", "-c", "x"}, {"bash", "-lic", "x"}}) {
    EXPECT_EQ(marker(root, command, 11, 11), root);
  }
  EXPECT_NE(key(marker(root, {"python"}, 11, 10, 1001)), key(root));
}

TEST(Job, EachCommandAtAnInteractiveShellIsANewOne) {
  for (const auto& command : std::vector<std::vector<std::string>>{
           {"-bash"}, {"zsh", "-l"}, {"bash", "--rcfile", "rc"}, {"tmux", "new"}}) {
    const std::string shell = marker(marker("", {"code"}, 5, 5), command, 10, 10);
    EXPECT_NE(key(marker(shell, {"python"}, 11, 11)), key(marker(shell, {"python"}, 12, 12)));
    EXPECT_EQ(key(marker(shell, {"producer"}, 11, 11)), key(marker(shell, {"consumer"}, 12, 11)));
    EXPECT_NE(key(marker(shell, {"python"}, 11, 10)), key(marker(shell, {"python"}, 12, 10)));
  }
}

TEST(Ledger, OfRacingSharesThatDoNotAllFitExactlyOneWins) {
  std::string folder = std::filesystem::temp_directory_path() / "gpuguard-test-XXXXXX";
  ASSERT_NE(mkdtemp(folder.data()), nullptr);
  std::barrier together(3);
  std::atomic<int> wins = 0;
  constexpr int kRounds = 5000;
  const auto race = [&](ledger::Share& share) {
    for (int round = 1; round <= kRounds; ++round) {
      together.arrive_and_wait();
      wins += share.try_raise(60, 100) ? 1 : 0;
      together.arrive_and_wait();
      EXPECT_EQ(wins, round);
      share.set(0);
    }
  };
  {
    // Opened on one thread: ThreadSanitizer does not see openat, so it takes a reused descriptor for a race.
    const auto join = [&] { return ledger::Share({folder, "race.ledger"}, {{}, {}, 0, 100, 100}, {}); };
    std::array<ledger::Share, 3> shares{join(), join(), join()};
    std::vector<std::jthread> runners;
    runners.reserve(shares.size());
    for (ledger::Share& share : shares) runners.emplace_back(race, std::ref(share));
  }
  std::filesystem::remove_all(folder);
}

TEST(Ledger, DamageDoesNotPassForALimit) {
  EXPECT_EQ(ledger::unseal(ledger::seal(8 * kGiB)), 8 * kGiB);
  for (const std::uint64_t damage :
       {std::uint64_t{0}, ~std::uint64_t{0}, ledger::seal(8 * kGiB) ^ kGiB, 8 * kGiB}) {
    EXPECT_EQ(ledger::unseal(damage), std::nullopt);
  }
}

}  // namespace
}  // namespace gpuguard
