// Galvatron's cost model on made-up profiles: its formulas by hand, and its search against enumeration.

#include <algorithm>

#include "planner/galvatron/formulas.h"
#include "planner/galvatron/galvatron_model.h"
#include "planner/galvatron/problem.h"
#include "planner/layer_search/analytic/analytic_model.h"
#include "tests/planner/support.h"

namespace shardwright::planner::galvatron {
namespace {

Json byDegree(double mb) { return Json::object({{"1", mb}, {"2", mb / 2}, {"4", mb / 4}, {"8", mb / 8}}); }

// A sample's activations are 8 MB between layers. `adjacent` and `strided` are bandwidths in MB/ms.
Problem madeUp(int layers, int ranks, double parameterMb, double activationMb, double adjacent,
               double strided) {
  Problem p{.layers = layers,
            .hidden = 4096,
            .sequence = 1024,
            .gpusPerNode = ranks,
            .memoryBytes = 20 * kGiB,
            .flags = {.sequenceParallel = true},
            .space = {.ranks = ranks,
                      .maxContext = 1,
                      .maxStages = 8,
                      .schedules = {Schedule::kOneFOneB},
                      .shardings = {Sharding::kZero2, Sharding::kZero3},
                      .recomputes = {Recompute::kNone, Recompute::kFull}},
            .layerForwardMs = {0, 2},
            .otherForwardMs = {0, 4},
            .memory = Json::object(),
            .allReduce = Json::object(),
            .pointToPoint = Json::object(),
            .overlap = 1.25};
  const auto table = [&](std::string_view name, const Json& entry) {
    for (const char* suffix : {"", "_sp"}) p.memory.set(cat(name, suffix), Json::object({{"1024", entry}}));
  };
  table("layertype_0",
        Json::object({{"parameter_size", parameterMb},
                      {"tp_activation_per_bsz_dict", byDegree(activationMb).set("checkpoint", 8)}}));
  table("other_memory_pp_off", Json::object({{"model_states", byDegree(800)}, {"activation", byDegree(80)}}));
  for (const char* end : {"other_memory_pp_on_first", "other_memory_pp_on_last"})
    table(end, Json::object({{"model_states", byDegree(400)}, {"activation", byDegree(40)}}));
  for (const int n : {2, 4, 8}) {
    p.allReduce.set(cat("allreduce_size_", n, "_consec_1"), adjacent)
        .set(cat("allreduce_size_", n, "_consec_0"), strided);
    p.pointToPoint.set(cat("pp_size_", n), adjacent);
    p.allReduceMs[n] = {{1, 2 / adjacent}, {101, 202 / adjacent}};
    p.allToAllMs[n] = {{1, 1 / adjacent}, {101, 101 / adjacent}};
  }
  return p;
}

TEST(GalvatronFormulas, PriceALayerAsWorkedByHand) {
  const Problem problem = madeUp(8, 8, 400, 100, 100, 10);
  const Frame frame{16, 4, 2};
  const Price price = layerPrice(
      problem, frame, {.data = 2, .tensor = 2, .sharding = Sharding::kZero3, .recompute = Recompute::kFull});
  // Two samples, 16 MB. Forward takes 2 ms; a sum of the 100 MB of gradients, 10 ms; an all-gather, 0.16 ms.
  EXPECT_NEAR(price.ms.total(), 4 * 2 + 9 * 0.16 + 10.0 / 2 + 2 * 2 * 16 / (100.0 * 8), 1e-9);
  EXPECT_NEAR(price.syncMs, 10 - 6 + 0.25 * 6, 1e-9);
  EXPECT_NEAR(price.mb(inFlight(frame, 0)), 800 * (7 * 0.503 + 1) / 8 + 8.0 / 2 * 2 * 2, 1e-9);
}

TEST(GalvatronFormulas, PriceTheEmbeddingAsWorkedByHand) {
  Problem problem = madeUp(8, 4, 400, 100, 100, 10);
  const Frame frame{4, 1, 1};
  const Price price = *embeddingPrice(problem, frame, {.data = 4, .sharding = Sharding::kZero3}, 0);
  EXPECT_NEAR(price.ms.total(), 3 * 4 + 2 * 0.375 * (1 - 1 / 1.25), 1e-9);
  EXPECT_NEAR(price.mb(1), 800 * 0.253 + 80, 1e-9);
  problem.flags.sequenceParallel = false;
  EXPECT_FALSE(embeddingPrice(problem, frame, {.tensor = 4}, 0));
}

TEST(GalvatronFormulas, KeepTheirDefects) {
  EXPECT_EQ(budgetMb(20 * kGiB), 20480);
  EXPECT_EQ(budgetMb(24 * kGiB), 19661);
  // A slow middle stage counts once, not for each of the 10 micro-batches.
  const std::vector<StageTime> stages{{1, 0}, {50, 0}, {1, 0}};
  EXPECT_DOUBLE_EQ(stepMs({10, 10, 3}, stages), 52 + 9);
  EXPECT_EQ(layerPrice(madeUp(8, 8, 400, 100, 100, 10), {8, 1, 1}, {.ulysses = 8}).syncMs, 0);
}

Problem randomProblem(Dice& dice) {
  const int layers = dice.between(1, 5);
  const int ranks = dice.among({1, 2, 4, 4, 8});
  const std::array sizes{dice.scale(20, 800), dice.scale(20, 800), dice.scale(1, 200), dice.scale(1, 200)};
  Problem p = madeUp(layers, ranks, sizes[0], sizes[1], sizes[2], sizes[3]);
  p.layerForwardMs = {dice.scale(0.01, 1), dice.scale(0.1, 10)};
  p.otherForwardMs = {0, dice.scale(0.1, 10)};
  Space& space = p.space;
  space.leastBatch = space.mostBatch = dice.among({4, 6, 8, 16});
  space.microBatches = dice.among({0, 1, 2, 4, 4});
  Flags& f = p.flags;
  for (bool* flag : {&f.fp32, &f.asyncGradReduce, &f.sequenceParallel}) *flag = dice.flip();
  if (!dice.flip()) space.recomputes.pop_back();
  if (!dice.flip()) space.shardings.pop_back();
  f.fineGrained = dice.between(0, 4) > 0;
  space.embeddingUlysses = !f.fineGrained || dice.flip();
  space.shardings[0] = dice.flip() ? Sharding::kNone : Sharding::kZero2;
  space.schedules[0] = dice.flip() ? Schedule::kGPipe : Schedule::kOneFOneB;
  space.maxTensor = dice.among({1, 2, 8});
  space.maxUlysses = dice.among({1, 2});
  return p;
}

// Empty if there are too many plans.
std::vector<Outcome> everyPlan(const Problem& problem, double mostPlans) {
  GalvatronModel model(problem);
  const std::vector<FrameBound> frames = model.frames();
  for (const FrameBound& f : frames)
    mostPlans -= std::pow(model.layerStrategies(f.frame).size(), problem.layers + 1);
  if (mostPlans < 0) return {};
  std::vector<Outcome> outcomes;
  for (const FrameBound& f : frames) {
    const std::vector<Strategy> strategies = model.layerStrategies(f.frame);
    for (const Strategy& s : strategies) {
      if ((s.tensor > 1 && !problem.flags.sequenceParallel) ||
          (s.ulysses > 1 && !problem.space.embeddingUlysses))
        continue;
      LayerPlan plan{problem.ranks(), f.frame, equalDivision(problem.layers, f.frame.stages), s,
                     std::vector<Strategy>(problem.layers)};
      plan.embedding.recompute = Recompute::kNone;
      forEachChoice(
          plan, std::vector(problem.layers, problem.flags.fineGrained ? strategies : std::vector{s}), [&] {
            const Estimate estimate = model.estimate(plan);
            outcomes.push_back({estimate.peakBytes(), f.frame.batch / estimate.time.total()});
          });
    }
  }
  return outcomes;
}

TEST(GalvatronSearch, EqualsBruteForceAtEveryBudget) {
  int compared = 0;
  for (unsigned seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    Problem problem = randomProblem(dice);
    const std::vector<Outcome> outcomes = everyPlan(problem, 20000);
    if (outcomes.empty()) continue;
    const double least = std::ranges::min(outcomes, {}, &Outcome::bytes).bytes;
    const double ample = std::ranges::max(outcomes, {}, &Outcome::throughput).bytes;
    EXPECT_EQ(budgetMb(*GalvatronModel(problem).leastMemory()) * kMiB, least);
    for (const double bytes :
         {least - kMiB, least, dice.scale(least, ample), dice.scale(least, ample), ample}) {
      problem.memoryBytes = static_cast<int64_t>(bytes);
      GalvatronModel model(problem);
      const double best = bestWithin(outcomes, model.budget());
      EXPECT_NEAR(searched(model), best, 1e-9 * best) << bytes;
    }
    ++compared;
  }
  EXPECT_GT(compared, 200);
}

TEST(GalvatronProfiles, KeepTheirFiguresInTheAnalyticModel) {
  const Problem problem = madeUp(8, 8, 400, 100, 100, 10);
  const Model model = toModel(problem);
  EXPECT_DOUBLE_EQ(model.types[0].parameters, 100.0 * kMiB);
  const Strategy data{.data = 8};
  const Estimate estimate =
      estimatePlan(model, toHardware(problem), {8, {8, 1, 1}, {8}, data, std::vector(8, data)});
  EXPECT_NEAR(estimate.time[Time::kCompute], 3 * (8 * 2 + 4) / 1000.0, 1e-9);
  EXPECT_DOUBLE_EQ(estimate.stages[0][Memory::kStates], (8 * 1600.0 + 800) * kMiB);
  const Json written =
      hardwareFiles(toHardware(problem)).at("allreduce_bandwidth_1nodes_8gpus_per_node.json");
  EXPECT_NEAR(written.at("allreduce_size_2_consec_0").number(), 10, 1e-9);
}

}  // namespace
}  // namespace shardwright::planner::galvatron
