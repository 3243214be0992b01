#include <gtest/gtest.h>

#include <vector>

#include "plugin/comm/forecast.h"
#include "plugin/comm/tallies.h"

namespace shardwright::watch {
namespace {

using Step = std::vector<Forecast::Collective>;

int surprisesIn(Forecast& forecast, const Step& step, bool restarts = true) {
  if (restarts) forecast.restart();
  int surprises = 0;
  for (const Forecast::Collective& next : step) {
    surprises += forecast.expects(next) ? 0 : 1;
    forecast.learn(next);
  }
  return surprises;
}

Step layers(int64_t size) {
  Step step(20, {7, size});
  step.push_back({8, 4});
  return step;
}

TEST(Forecast, KnowsWhereARunOfLikeCollectivesEnds) {
  Forecast forecast;
  EXPECT_GT(surprisesIn(forecast, layers(64)), 0);
  surprisesIn(forecast, layers(64));
  EXPECT_EQ(surprisesIn(forecast, layers(64)), 0);
  EXPECT_EQ(surprisesIn(forecast, layers(96)), 1);
  EXPECT_EQ(surprisesIn(forecast, layers(96)), 0);
}

TEST(Forecast, FollowsALoopThatCallsNoModel) {
  Forecast forecast;
  const Step step{{1, 8}, {1, 16}, {2, 8}};
  for (int k = 0; k < 3; ++k) surprisesIn(forecast, step, false);
  EXPECT_EQ(surprisesIn(forecast, step, false), 0);
}

TEST(Forecast, NeverExpectsTwoCollectives) {
  Forecast forecast;
  for (uint64_t turn = 0; turn < 2000; ++turn) {
    int expected = 0;
    for (uint64_t label = 0; label < 3; ++label)
      for (int64_t size = 0; size < 3; ++size) expected += forecast.expects({label, size}) ? 1 : 0;
    ASSERT_LE(expected, 1);
    if (mixed(1, turn) % 7 == 0) forecast.restart();
    forecast.learn({mixed(2, turn) % 3, static_cast<int64_t>(mixed(3, turn) % 3)});
  }
}

bool conflicts(const std::map<Series, Tally>& mine, const std::map<Series, Tally>& theirs) {
  const auto sent = [](const std::map<Series, Tally>& tallies) {
    return Standing::read(Standing{.tallies = tallies}.text());
  };
  return conflict(sent(mine), sent(theirs), "tp",
                  [](const Series& series) { return series.group != "other"; })
      .has_value();
}

TEST(Tallies, ASlowRankIsNoConflict) {
  const Tally waits{.count = 5, .met = 5, .meets = true, .last = "a \"sum\""};
  EXPECT_FALSE(conflicts({{{"tp"}, waits}}, {{{"tp"}, {.count = 4}}}));
  EXPECT_FALSE(conflicts({{{"tp"}, waits}}, {{{"tp"}, waits}}));
  EXPECT_FALSE(conflicts({{{"tp"}, waits}}, {{{"tp"}, {.count = 6, .met = 5}}}));
  EXPECT_FALSE(conflicts({{{"tp"}, waits}}, {{{"other"}, {.count = 1}}}));
  EXPECT_FALSE(conflicts({{{"tp"}, waits}}, {{{"dp"}, {.count = 1, .ordered = false}}}));
}

TEST(Tallies, RanksThatWaitInDifferentPlacesConflict) {
  const Tally waits{.count = 5, .met = 5, .meets = true, .last = "a \"sum\""};
  EXPECT_TRUE(conflicts({{{"tp"}, waits}}, {{{"tp"}, {.count = 9, .met = 4}}}));
  EXPECT_TRUE(conflicts({{{"tp"}, waits}}, {{{"tp"}, {.count = 4}}, {{"dp"}, {.count = 1}}}));
}

}  // namespace
}  // namespace shardwright::watch
