// The search over a pipeline's stages under Galvatron's score, against enumeration of every stage's counts.

#include <deque>

#include "planner/galvatron/pipeline.h"
#include "tests/planner/support.h"

namespace shardwright::planner::galvatron {
namespace {

// As in real problems, the options are degrees with ZeRO-3 and recomputation each on or off.
std::vector<Option> randomOptions(Dice& dice, int degrees, double mostSync) {
  std::vector<Option> options;
  for (int degree = 0; degree < degrees; ++degree) {
    const double work = dice.scale(1, 3), gather = dice.scale(0.05, 1), again = dice.scale(0.1, 1);
    const double sync = dice.between(0, 5) == 0 ? 0 : dice.scale(mostSync / 8, mostSync);
    const int states = dice.between(1, 300), activations = dice.between(1, 300);
    for (int kind = 0, kinds = dice.among({1, 2, 4}); kind < kinds; ++kind) {
      const int recomputes = kind % 2, shards = kind / 2;
      options.push_back({{work + shards * gather + recomputes * again, sync * (1 - 0.1 * recomputes)},
                         50 + (1 - shards) * states + (1 - recomputes) * activations + dice.between(0, 1),
                         static_cast<int>(options.size())});
    }
  }
  return options;
}

void listTimes(const Stage& stage, size_t first, int left, StageTime time, int64_t mb,
               std::vector<StageTime>& times) {
  if (mb > stage.budgetMb) return;
  if (left == 0) return times.push_back(time);
  for (size_t i = first; i < stage.options->all().size(); ++i) {
    const Option& o = stage.options->all()[i];
    listTimes(stage, i, left - 1, {time.work + o.time.work, time.sync + o.time.sync}, mb + o.mb, times);
  }
}

double leastMs(const Frame& frame, const std::vector<std::vector<StageTime>>& choices,
               std::vector<StageTime>& chosen) {
  if (chosen.size() == choices.size()) return stepMs(frame, chosen);
  double least = kInfinity;
  for (const StageTime& time : choices[chosen.size()]) {
    chosen.push_back(time);
    least = std::min(least, leastMs(frame, choices, chosen));
    chosen.pop_back();
  }
  return least;
}

// The time of a solution, from its layers alone. Infinite if a stage does not fit.
double scoreOf(const Frame& frame, const std::vector<Stage>& stages, const PipelineSolution& solution) {
  std::vector<StageTime> times;
  auto id = solution.ids.begin();
  for (const Stage& stage : stages) {
    StageTime& time = times.emplace_back(stage.embedding);
    int64_t mb = 0;
    for (int layer = 0; layer < stage.layers; ++layer) {
      const Option& o = stage.options->all()[*id++];
      time = {time.work + o.time.work, time.sync + o.time.sync};
      mb += o.mb;
    }
    if (mb > stage.budgetMb) return kInfinity;
  }
  return stepMs(frame, times);
}

// A slow first stage, and sync that only the late ones cannot avoid, make it pay to slow down those between.
std::vector<Stage> randomStages(Dice& dice, std::deque<StageOptions>& options, int degrees, int count,
                                int layers) {
  const bool alike = dice.between(0, 3) == 0;
  std::vector<Stage> stages;
  for (int stage = 0; stage < count; ++stage) {
    if (stage == 0 || !alike)
      options.emplace_back(randomOptions(dice, degrees, dice.scale(2, 8) * (alike ? 3 : 0.3 + 1.5 * stage)));
    const auto [least, most] = std::ranges::minmax(mapped(options.back().all(), &Option::mb));
    const int own = layers + (stage == count - 1 ? dice.between(0, layers) : 0);
    const double embedding = stage == 0 ? layers * dice.scale(0.3, 4) : 0;
    stages.push_back(
        {&options.back(), own, dice.between(own * least, own * most + 1), {embedding, -embedding}});
  }
  return stages;
}

TEST(GalvatronPipeline, EqualsEnumerationAlsoWhereASlowerStageIsBetter) {
  int compared = 0, slowed = 0;
  for (unsigned seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const int count = dice.among({1, 2, 3, 3, 4, 4, 5});
    std::deque<StageOptions> options;
    const int degrees = dice.between(1, 3);
    const std::vector<Stage> stages =
        randomStages(dice, options, degrees, count, dice.between(1, 12 / count));
    const Frame frame{.microBatches = count * dice.among({1, 1, 2, 8}), .stages = count};
    std::vector<std::vector<StageTime>> choices(count);
    double plans = 1;
    for (int i = 0; i < count; ++i) {
      listTimes(stages[i], 0, stages[i].layers, stages[i].embedding, 0, choices[i]);
      plans *= static_cast<double>(choices[i].size());
    }
    if (plans > 10000) continue;
    std::vector<StageTime> chosen;
    const double best = leastMs(frame, choices, chosen);
    const std::optional<PipelineSolution> found = solvePipeline(frame, stages, kInfinity);
    ASSERT_TRUE(found);
    EXPECT_NEAR(scoreOf(frame, stages, *found), best, 1e-9 * best);
    EXPECT_LE(pipelineBound(frame, stages), best * (1 + 1e-12));
    EXPECT_TRUE(solvePipeline(frame, stages, best * (1 + 1e-8)));
    EXPECT_FALSE(solvePipeline(frame, stages, best));
    ++compared;

    // The same without the mixes that another beats in both times.
    for (std::vector<StageTime>& times : choices) {
      std::erase_if(times, [all = times](StageTime t) {
        return std::ranges::any_of(all, [&](StageTime u) { return u.work < t.work && u.sync <= t.sync; });
      });
    }
    slowed += leastMs(frame, choices, chosen) > best * (1 + 1e-9) ? 1 : 0;
  }
  EXPECT_GT(compared, 300);
  EXPECT_GT(slowed, 8);
}

// Too large to enumerate. No plan may be better that differs in one layer.
TEST(GalvatronPipeline, SolvesDeepStagesWithManyOptions) {
  for (unsigned seed = 0; seed < 4; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const int count = dice.among({4, 8});
    std::deque<StageOptions> options;
    const std::vector<Stage> stages = randomStages(dice, options, 7, count, dice.among({7, 15, 100}));
    const Frame frame{.microBatches = count * dice.among({1, 2, 4}), .stages = count};
    PipelineSolution found = *solvePipeline(frame, stages, kInfinity);
    EXPECT_NEAR(scoreOf(frame, stages, found), found.ms, 1e-9 * found.ms);
    for (int trial = 0; trial < 300; ++trial) {
      int& id = found.ids[dice.between(0, static_cast<int>(found.ids.size()) - 1)];
      const int old = std::exchange(id, dice.between(0, 6));
      EXPECT_GE(scoreOf(frame, stages, found), found.ms * (1 - 1e-9));
      id = old;
    }
  }
}

}  // namespace
}  // namespace shardwright::planner::galvatron
