#include <gtest/gtest.h>

#include <random>
#include <set>

#include "policy/memory/blocks.h"
#include "policy/memory/budget.h"
#include "policy/memory/implicit_memory.h"
#include "policy/settings/growth.h"
#include "policy/settings/view.h"
#include "shim/reporting/folding.h"

namespace gpuguard {
namespace {

TEST(Bytes, ArithmeticSaturates) {
  EXPECT_EQ(round_up(kUnlimited - 1, kBlock), kUnlimited);
  EXPECT_EQ(times(Bytes{1} << 40, Bytes{1} << 40), kUnlimited);
  EXPECT_EQ(minus(1, 2), 0U);
  EXPECT_EQ(format_bytes(1536 * kMiB), "1.5 GiB");
  EXPECT_EQ(format_bytes(kUnlimited), "16 EiB");
}

TEST(Budget, AReservationCountsUntilItIsCancelled) {
  Budget budget(100);
  ASSERT_TRUE(budget.try_reserve(60));
  EXPECT_FALSE(budget.try_reserve(60));
  EXPECT_FALSE(budget.try_reserve(kUnlimited));
  budget.cancel(60);
  EXPECT_TRUE(budget.try_reserve(100));
  EXPECT_EQ(budget.peak(), 0U);
}

TEST(Budget, ASettlementMayGrowOnlyIntoWhatRemains) {
  Budget budget(100);
  ASSERT_TRUE(budget.try_reserve(60));
  EXPECT_FALSE(budget.try_settle(60, Kind::linear, 101));
  EXPECT_TRUE(budget.try_settle(60, Kind::linear, 100));
  budget.unsettle(Kind::linear, 100);
  EXPECT_EQ(budget.remaining(), 0U);
  budget.cancel(100);
  EXPECT_EQ(budget.remaining(), 100U);
  EXPECT_EQ(budget.peak(), 100U);
}

TEST(Budget, ImplicitMemoryMayOverdrawIt) {
  Budget budget(100);
  budget.charge(Kind::implicit, 300);
  EXPECT_EQ(budget.remaining(), 0U);
  budget.correct(Kind::implicit, 300, 40);
  EXPECT_EQ(budget.remaining(), 60U);
}

TEST(Blocks, AgreeWithCountingEveryBlock) {
  std::mt19937_64 random(7);
  std::vector<std::pair<std::uint64_t, Bytes>> ranges;
  for (std::uint64_t address = kBlock; ranges.size() < 300;) {
    const std::array<Bytes, 4> sizes{512, 1 + random() % kMiB, round_up(address + 1, kBlock) - address,
                                     1 + random() % (9 * kMiB)};
    address += ranges.emplace_back(address, sizes.at(random() % 4)).second;
  }
  Blocks blocks;
  Bytes charged = 0;
  std::set<std::size_t> live;
  for (int step = 0; step < 3000; ++step) {
    const std::size_t pick = random() % ranges.size();
    if (live.insert(pick).second) {
      charged += blocks.add(ranges[pick].first, ranges[pick].second);
    } else {
      charged -= blocks.remove(ranges[pick].first, ranges[pick].second);
      live.erase(pick);
    }
    std::set<std::uint64_t> touched;
    for (const std::size_t index : live) {
      const auto [address, size] = ranges[index];
      for (auto block = address / kBlock; block <= (address + size - 1) / kBlock; ++block)
        touched.insert(block);
    }
    ASSERT_EQ(charged, touched.size() * kBlock);
  }
}

TEST(Blocks, ASmallAllocationIsNotExpectedInTheTailOfALargeOne) {
  Blocks blocks;
  blocks.add(kBlock, 3 * kMiB);
  EXPECT_FALSE(blocks.may_absorb(kMiB));
  blocks.add(4 * kBlock, kMiB);
  EXPECT_TRUE(blocks.may_absorb(kMiB));
}

View view(const char* first, const char* second, Bytes total) {
  const Settings settings = read_settings(std::array<const char*, 3>{first, second}.data());
  return View::of(settings, settings.limit.for_card({0, ""}, total), total);
}

TEST(View, GrowthHidesATenthWithinBounds) {
  EXPECT_EQ(view("GPUGUARD_GROWTH=on", "", 80 * kGiB).headroom, kGiB);
  EXPECT_EQ(view("GPUGUARD_GROWTH=on", "GPUGUARD_LIMIT=5000M", 80 * kGiB).headroom, 500 * kMiB);
  EXPECT_EQ(view("GPUGUARD_GROWTH=on", "", 2 * kGiB).headroom, 256 * kMiB);
  EXPECT_EQ(view("GPUGUARD_GROWTH=on", "GPUGUARD_HEADROOM=0", 2 * kGiB).headroom, 0U);
  EXPECT_EQ(view("GPUGUARD_HEADROOM=25%", "GPUGUARD_LIMIT=4G", 16 * kGiB).headroom, kGiB);
  EXPECT_EQ(view("GPUGUARD_HEADROOM=8G", "GPUGUARD_LIMIT=4G", 16 * kGiB).headroom, 2 * kGiB);
}

TEST(View, FreeIsNeverMoreThanTheCardHasNorBelowZero) {
  const View limited{.limit = 100, .headroom = 10};
  EXPECT_EQ(limited.shown({900, 1000}, 30).free, 60U);
  EXPECT_EQ(limited.shown({900, 1000}, 30).total, 90U);
  EXPECT_EQ(limited.shown({25, 1000}, 30).free, 15U);
  EXPECT_EQ(limited.shown({900, 1000}, 300).free, 0U);
}

TEST(Growth, AnArenaIsLargeAndAtLeastHalfOfFree) {
  EXPECT_TRUE(is_arena(256 * kMiB, 512 * kMiB));
  EXPECT_FALSE(is_arena(255 * kMiB, 256 * kMiB));
  EXPECT_FALSE(is_arena(kGiB, 3 * kGiB));
}

using List = std::vector<ProcessUse>;

TEST(OwnEntry, AStrangerWithOurPidIsNotUs) {
  OwnEntry entry;
  const List after{{7, 9000}, {5001, 300}};
  entry.identify(List{{7, 9000}}, after, 7);
  EXPECT_EQ(entry.narrow(after, 0).most, 300U);
}

TEST(OwnEntry, CandidatesDropOutAsTheFiguresDiverge) {
  OwnEntry entry;
  entry.identify({}, List{{5001, 300}, {5002, 300}}, 7);
  const List now{{5001, 1300}, {5002, 800}};
  EXPECT_EQ(entry.narrow(now, 500).least, 800U);
  EXPECT_FALSE(entry.is_known());
  EXPECT_EQ(entry.narrow(now, 1000).least, 1300U);
  EXPECT_TRUE(entry.is_known());
  EXPECT_EQ(entry.narrow({}, 0).most, kUnlimited);
}

TEST(Estimates, ABusyNeighbourCostsABoundedAmount) {
  EXPECT_EQ(estimate_context(700 * kMiB, 9 * kGiB, 16 * kGiB), 700 * kMiB);
  EXPECT_EQ(estimate_context(8 * kGiB, 9 * kGiB, 16 * kGiB), 512 * kMiB);
  EXPECT_EQ(estimate_context(std::nullopt, 300 * kMiB, 16 * kGiB), 300 * kMiB);
  EXPECT_EQ(estimate_context(std::nullopt, kGiB, 2 * kGiB), 256 * kMiB);
  EXPECT_EQ(estimate_code(0, 8 * kGiB), 512 * kMiB);
  EXPECT_EQ(estimate_code(900 * kMiB, 400 * kMiB), kGiB);
  EXPECT_EQ(estimate_deferred(80 * kMiB, kGiB, false), 80 * kMiB);
  EXPECT_EQ(estimate_deferred(80 * kMiB, -static_cast<std::int64_t>(kGiB), false), 80 * kMiB);
  EXPECT_EQ(estimate_deferred(80 * kMiB, -static_cast<std::int64_t>(100 * kMiB), false), 0U);
  EXPECT_EQ(estimate_deferred(400 * kMiB, 200 * kMiB, false), 512 * kMiB);
  EXPECT_EQ(estimate_deferred(100 * kMiB, 200 * kMiB, true), 128 * kMiB);
}

TEST(Folding, ShowsAFewThenOneAMinuteWithTheCount) {
  Folding folding;
  const Folding::Clock::time_point start;
  int shown = 0;
  for (std::size_t detail = 0; detail < 5000; ++detail)
    shown += folding.admit("topic", detail, start) ? 1 : 0;
  EXPECT_EQ(shown, 3);
  EXPECT_EQ(folding.admit("other", 0, start), 0U);
  EXPECT_EQ(folding.admit("other", 0, start), std::nullopt);
  EXPECT_EQ(folding.admit("topic", 0, start + std::chrono::minutes(1)), 4997U);
  EXPECT_EQ(folding.take_folded().size(), 1U);
}

}  // namespace
}  // namespace gpuguard
