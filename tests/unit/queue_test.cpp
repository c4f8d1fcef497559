#include <gmock/gmock.h>

#include <random>

#include "policy/queue/rooms.h"

namespace gpuguard::queue {
namespace {

using testing::ElementsAre;

constexpr Bytes kTotal = 16 * kGiB;

class Queue : public testing::Test {
 protected:
  Waiting& wait(int user, Bytes gib, const std::vector<Key>& cards = {1, 2}, std::uint32_t count = 1) {
    Waiting& job = line_.emplace_back(Waiting{{user, 0}, {}, {}});
    job.request.job.own = job.request.since_ns = ++last_job_;
    job.request.count = count;
    for (const Key card : cards) job.options.push_back({card, gib * kGiB, kUnlimited, kUnlimited});
    return job;
  }
  void hold(int user, Bytes gib, Key card, Key job = 0) {
    claims_.push_back(
        {{user, 0}, {job != 0 ? job : UINT32_MAX + claims_.size(), 0, 0}, card, gib * kGiB, gib * kGiB});
  }

  std::vector<Key> order() {
    put_in_line(line_, claims_);
    std::vector<Key> jobs;
    jobs.reserve(line_.size());
    for (const Waiting& job : line_) jobs.push_back(job.request.job.own);
    return jobs;
  }
  std::vector<Turn> turns() {
    order();
    return plan(line_, claims_, cards_, [&](const Waiting& job) { return job.request.job.own != absent_; });
  }

  std::vector<Waiting> line_;
  std::vector<Claimed> claims_;
  std::vector<CardState> cards_{{1, kTotal}, {2, kTotal}};
  Key absent_ = 0;
  Key last_job_ = 0;
};

MATCHER_P(StartsOn, card, "") {
  return arg.obstacle == Obstacle::none && arg.cards == std::vector<Key>{Key(card)};
}
MATCHER_P(Earmarks, card, "") {
  return arg.obstacle != Obstacle::none && arg.cards == std::vector<Key>{Key(card)};
}
MATCHER(OnlyWaits, "") { return arg.obstacle != Obstacle::none && arg.cards.empty(); }

TEST_F(Queue, UsersTakeTurnsByWhatTheyWouldHold) {
  hold(1, 6, 1);
  for (const int user : {1, 1, 2, 2, 2, 3}) wait(user, 4);
  EXPECT_THAT(order(), ElementsAre(3, 6, 4, 1, 5, 2));
}

TEST_F(Queue, OnlyTheNextInLineForACardEarmarksIt) {
  hold(1, 8, 1);
  hold(1, 4, 2);
  for (const Bytes gib : {15, 15, 8, 4}) wait(2, gib);
  EXPECT_THAT(turns(), ElementsAre(Earmarks(2), OnlyWaits(), StartsOn(1), OnlyWaits()));
}

TEST_F(Queue, EachOfTwoCardsThatJobsAreTiedToHasItsOwnNextInLine) {
  hold(1, 8, 1);
  hold(1, 8, 2);
  wait(2, 15, {1});
  wait(2, 15, {2});
  wait(2, 1);
  EXPECT_THAT(turns(), ElementsAre(Earmarks(1), Earmarks(2), OnlyWaits()));
}

TEST_F(Queue, AnAbsentWaiterNeitherStartsNorEarmarks) {
  hold(1, 8, 1);
  absent_ = wait(2, 15, {1}).request.job.own;
  wait(2, 8, {1});
  EXPECT_THAT(turns(), ElementsAre(OnlyWaits(), StartsOn(1)));
}

TEST_F(Queue, AJobUnderItsCeilingHoldsUpOnlyItsOwnUser) {
  hold(1, 7, 1);
  for (const Bytes gib : {7, 2}) wait(1, gib, {1}).options[0].persons_allowance = 12 * kGiB;
  wait(2, 2, {1}).request.user_also_holds = kTotal;
  EXPECT_THAT(turns(), ElementsAre(Earmarks(1), OnlyWaits(), StartsOn(1)));
}

TEST_F(Queue, AJobThatOutsidersHaveLongKeptOutEarmarksNothingUntilTheyGo) {
  cards_[0].outside = kGiB;
  hold(1, 2, 1);
  wait(2, 16, {1}).request.given_up = 1;
  wait(2, 2, {1});
  EXPECT_THAT(turns(), ElementsAre(OnlyWaits(), StartsOn(1)));
  cards_[0].outside = 0;
  EXPECT_THAT(turns(), ElementsAre(Earmarks(1), OnlyWaits()));
}

TEST_F(Queue, AnOverdueJobStaysNextInLineAndEarmarksOneMoreCard) {
  hold(1, 1, 1);
  hold(3, 8, 2);
  wait(1, 16);
  wait(2, 4);
  EXPECT_THAT(turns(), ElementsAre(StartsOn(1), Earmarks(1)));
  line_.back().request.overdue = 1;
  const auto later = turns();
  EXPECT_THAT(later[0].cards, ElementsAre(1, 2));
  EXPECT_THAT(later[1], OnlyWaits());
}

TEST_F(Queue, AUsersClaimsOnAllCardsStayWithinTheirTotal) {
  for (const Bytes gib : {7, 7, 7, 1}) wait(1, gib).request.total_allowance = 16 * kGiB;
  wait(2, 1).request.user_also_holds = 99 * kGiB;
  EXPECT_THAT(turns(), ElementsAre(StartsOn(1), StartsOn(2), OnlyWaits(), OnlyWaits(), StartsOn(1)));
}

TEST_F(Queue, ADesktopDoesNotKeepACardFromBeingTakenWhole) {
  cards_ = {{1, kTotal, 500 * kMiB, false}, {2, kTotal, 500 * kMiB, true}};
  wait(1, 16);
  EXPECT_THAT(turns(), ElementsAre(StartsOn(2)));
}

TEST_F(Queue, AClaimThatIsNotConfirmedLetsNoOtherProcessOfItsJobIn) {
  const Waiting& job = wait(1, 10, {1});
  hold(2, 10, 1);
  hold(1, 10, 1, job.request.job.own);
  EXPECT_TRUE(fits(job, std::array<Key, 1>{1}, claims_, cards_));
  claims_.back().confirmed = 0;
  EXPECT_FALSE(fits(job, std::array<Key, 1>{1}, claims_, cards_));
}

TEST_F(Queue, OnlyAJobThatIsPartOfADeadlockGivesWay) {
  cards_.push_back({3, kTotal});
  hold(1, 10, 1, wait(1, 10, {2}).request.job.own);
  hold(2, 10, 2, 2);
  EXPECT_EQ(deadlock_victim(line_, claims_, cards_), std::nullopt);
  wait(2, 10, {1});
  hold(3, 10, 3, wait(3, 10, {1}).request.job.own);
  EXPECT_EQ(deadlock_victim(line_, claims_, cards_), 1);
  line_[1].request.has_yielded = 1;
  EXPECT_EQ(deadlock_victim(line_, claims_, cards_), 0);
}

TEST_F(Queue, NoPlanOverbooksACardOrDependsOnTheOrderInWhichBoardsWereRead) {
  std::mt19937 random(1);
  for (int round = 0; round < 500; ++round) {
    line_.clear();
    claims_.clear();
    for (CardState& card : cards_) {
      hold(static_cast<int>(random() % 3), 1 + random() % 8, card.card);
      card.outside = random() % 4 * kGiB;
    }
    for (int job = 0; job < 12; ++job)
      wait(static_cast<int>(random() % 3), 1 + random() % 8, {1, 2}, 1 + random() % 2);
    const auto first_order = order();
    std::ranges::shuffle(line_, random);
    ASSERT_EQ(order(), first_order);
    std::map<Key, Bytes> booked{{1, claims_[0].bytes + cards_[0].outside},
                                {2, claims_[1].bytes + cards_[1].outside}};
    for (std::size_t place = 0; const Turn& turn : turns()) {
      const Waiting& job = line_[place++];
      if (turn.obstacle != Obstacle::none) continue;
      ASSERT_EQ(turn.cards.size(), job.request.count);
      for (const Key card : turn.cards) ASSERT_LE(booked[card] += job.options[0].need, kTotal);
    }
  }
}

}  // namespace
}  // namespace gpuguard::queue
