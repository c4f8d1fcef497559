#include <gmock/gmock.h>
#include <unistd.h>

#include <barrier>
#include <list>
#include <thread>

#include "policy/accounts/ancestry.h"
#include "policy/accounts/usage.h"
#include "policy/base/clock.h"

namespace gpuguard::ledger {
namespace {

constexpr Bytes kLimit = 100 * kMiB;

// Several shares of one job, which no other test has, as if each were a process.
class Shares : public testing::Test {
 protected:
  Share& join() { return shares_.emplace_back(&ledger_, chain_, CardName{0, "GPU-aa"}, kGiB); }
  [[nodiscard]] Key job() const { return chain_.innermost_job().key; }

  const std::string folder_ =
      "GPUGUARD_STATE_DIR=" + std::to_string(getpid()) + '.' + std::to_string(boot_time_ns());
  const std::array<const char*, 3> environment_{"GPUGUARD_LIMIT=100M", folder_.c_str()};
  const Launch launch_ = own_launch({}, environment_.data());
  Settings settings_;
  const Chain chain_{descend(std::nullopt, launch_), launch_, settings_};
  Ledger ledger_ = Ledger::own();
  std::list<Share> shares_;
};

TEST_F(Shares, OfRacersThatDoNotAllFitExactlyOneWins) {
  std::barrier together(3);
  std::atomic<int> wins = 0;
  constexpr int kRounds = 5000;
  const auto race = [&](Share& share) {
    for (int round = 1; round <= kRounds; ++round) {
      together.arrive_and_wait();
      bool has_won = share.try_raise(60 * kMiB);
      while (!has_won && share.take_undecided()) {
        while (share.is_room_in_doubt()) std::this_thread::yield();
        has_won = share.try_raise(60 * kMiB);
      }
      wins += has_won ? 1 : 0;
      together.arrive_and_wait();
      EXPECT_EQ(wins, round);
      share.set(0);
    }
  };
  for (int i = 0; i < 3; ++i) join().set_context_start({});
  for (Share& share : shares_) share.limit();
  std::vector<std::jthread> runners;
  runners.reserve(shares_.size());
  for (Share& share : shares_) runners.emplace_back(race, std::ref(share));
}

TEST_F(Shares, ARivalThatIsStoppedInMidClaimCountsAsHavingWon) {
  Holding stopped = chain_.holding_on(key_of_card({0, "GPU-aa"}), ledger_);
  stopped.claim = {.bytes = 60 * kMiB, .is_pending = 1, .is_guess = 0};
  ASSERT_TRUE(ledger_.insert(ledger_->holdings, stopped));
  Share& share = join();
  EXPECT_FALSE(share.try_raise(41 * kMiB));
  EXPECT_TRUE(share.take_undecided());
  while (share.is_room_in_doubt()) usleep(1000);
  EXPECT_FALSE(share.try_raise(41 * kMiB));
  EXPECT_FALSE(share.take_undecided()) << "it was waited for a second time";
  EXPECT_TRUE(share.try_raise(40 * kMiB));
}

TEST_F(Shares, ACardIsJoinedOnlyWhenItIsUsed) {
  Share& share = join();
  const Key folder = chain_.innermost_job().state_folder;
  EXPECT_EQ(share.limit(), kLimit);
  EXPECT_THAT(read_usage(ledger_, folder), testing::IsEmpty());
  ASSERT_TRUE(share.try_raise(kMiB));
  EXPECT_THAT(read_usage(ledger_, folder), testing::ElementsAre(testing::Field(&Usage::used, kMiB)));
}

TEST_F(Shares, OnlyTheFirstContextMayPassTheLimit) {
  Share& first = join();
  EXPECT_TRUE(first.try_raise_for_context(2 * kLimit, 0));
  EXPECT_FALSE(first.try_raise_for_context(3 * kLimit, 0));
  EXPECT_FALSE(join().try_raise_for_context(1, 0));
}

TEST_F(Shares, AResizeReplacesOnlyTheResizesThatItCovers) {
  Share& share = join();
  for (const char* limit : {"200M", "0=300M", "1=400M", "0=500M"}) ledger_.resize(job(), limit);
  EXPECT_EQ(share.limit(), 500 * kMiB);
  EXPECT_EQ(ledger_.resizes_of(job(), 0).size(), 3U);
  ledger_.resize(job(), "25%");
  EXPECT_EQ(share.limit(), 256 * kMiB);
  EXPECT_EQ(ledger_.resizes_of(job(), 0).size(), 1U);
  EXPECT_THAT(ledger_.resizes_of(job(), boot_time_ns()), testing::IsEmpty());
}

TEST(Table, ARowThatAKilledWriterLeftIsTakenBackAndAnOldIdNamesNothing) {
  const auto table = std::make_unique<Table<int, 2>>();
  const RowId first = *table->insert(1, 10, 7);
  const RowId second = *table->insert(2, 10, 7);
  EXPECT_FALSE(table->insert(3, 10, 7));
  ASSERT_TRUE(table->erase(first));
  EXPECT_EQ(table->insert(3, 10, 7)->index, first.index);
  EXPECT_FALSE(table->erase(first));

  auto* state = reinterpret_cast<RowState*>(table.get()) + 1 + second.index;  // past the count of rows
  state->phase = Phase::being_written;
  table->erase_unfinished(8, [](int) { return true; });
  table->erase_unfinished(7, [](int pid) { return pid != 10; });
  EXPECT_FALSE(table->insert(4, 11, 7));
  table->erase_unfinished(7, [](int pid) { return pid == 10; });
  EXPECT_TRUE(table->insert(4, 11, 7));
}

}  // namespace
}  // namespace gpuguard::ledger
