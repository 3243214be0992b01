#include <gtest/gtest.h>

#include <algorithm>

#include "tests/plugin/owners.h"

namespace shardwright {
namespace {

template <class Check>
void forRandomSplits(const Check& check) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 500; ++trial) {
    const Split split = randomSplit(random, between(random, 1, 40), 3);
    check(split, ownersOf(split), random);
  }
}

TEST(Split, ChunksAsTorchDoes) {
  EXPECT_EQ(ownersOf(Split::chunk(7, 3)), (Owners{0, 0, 0, 1, 1, 1, 2}));
  EXPECT_EQ(ownersOf(Split::chunk(4, 3)), (Owners{0, 0, 1, 1}));
  EXPECT_EQ(Split::chunk(0, 3).count(0), 0);
}

TEST(Split, IsEqualExactlyWhenItsOwnersAre) {
  forRandomSplits([](const Split& split, Owners owners, std::mt19937&) {
    EXPECT_EQ(splitOf(owners), split);
    ++owners.back();
    EXPECT_NE(splitOf(owners), split);
  });
}

TEST(Split, CountsWhatItOwns) {
  forRandomSplits([](const Split& split, const Owners& owners, std::mt19937&) {
    for (int rank = 0; rank < 3; ++rank) {
      EXPECT_EQ(split.count(rank), std::ranges::count(owners, rank));
      EXPECT_EQ(split.owned(rank).size(), split.count(rank));
    }
  });
}

TEST(Split, FindsAnOwnersIndicesAmongOthers) {
  forRandomSplits([](const Split& split, const Owners& owners, std::mt19937& random) {
    IndexSet among, expected;
    for (int64_t i = 0; i < split.size(); ++i) {
      if (between(random, 0, 2) == 0) continue;
      among.append({i, i + 1});
      if (owners[i] == 1) expected.append({i, i + 1});
    }
    EXPECT_EQ(split.owned(1, among), expected);
  });
}

TEST(Split, HasTheShortestPeriodThatFitsTwice) {
  forRandomSplits([](const Split& split, const Owners& owners, std::mt19937&) {
    int64_t period = 1;
    while (2 * period <= split.size() && !std::equal(owners.begin() + period, owners.end(), owners.begin()))
      ++period;
    EXPECT_EQ(split.period(), 2 * period <= split.size() ? period : split.size());
  });
}

TEST(Split, SlicesAndFlipsLikeAList) {
  forRandomSplits([](const Split& split, const Owners& owners, std::mt19937& random) {
    const int start = between(random, 0, split.size() - 1), step = between(random, 1, 3);
    Owners sliced;
    for (size_t i = start; i < owners.size(); i += step) sliced.push_back(owners[i]);
    EXPECT_EQ(split.slice(start, std::ssize(sliced), step), splitOf(sliced));
    EXPECT_EQ(split.flipped(), splitOf({owners.rbegin(), owners.rend()}));
    EXPECT_EQ(split.tiled(2), Split::concatenate({split, split}));
    EXPECT_EQ(split.scaled(3).coarsened(3), split);
  });
}

TEST(Split, StaysSmallWhenItRepeats) {
  const Split flattened = Split::chunk(8, 2).tiled(1'000'000'000);
  EXPECT_EQ(flattened.pattern().size(), 2);
  EXPECT_EQ(flattened.count(1), 4'000'000'000);
}

TEST(IndexSet, PositionsAndMembersAreInverse) {
  const IndexSet held(std::vector<Range>{{8, 12}, {2, 4}, {3, 5}}), part(std::vector<Range>{{4, 5}, {8, 10}});
  EXPECT_EQ(held.positionsOf(part), IndexSet(Range{2, 5}));
  EXPECT_EQ(held.at(held.positionsOf(part)), part);
  EXPECT_EQ(held.countBelow(9), 4);
}

TEST(Division, RoundsNegativeNumbersTruly) {
  EXPECT_EQ(floorDiv(-3, 2), -2);
  EXPECT_EQ(ceilDiv(-3, 2), -1);
  EXPECT_EQ(floorMod(-3, 5), 2);
}

}  // namespace
}  // namespace shardwright
