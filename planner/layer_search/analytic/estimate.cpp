#include <algorithm>

#include "planner/layer_search/analytic/analytic_model.h"
#include "planner/layer_search/analytic/pipeline_cost.h"
#include "support/error.h"

namespace shardwright::planner {
namespace {

void requireSuits(const Model& model, const LayerPlan& plan) {
  plan.verify();
  if (plan.layers.size() != model.layers.size()) {
    fail("the plan has ", plan.layers.size(), " layers, but the model has ", model.layers.size(),
         ". Use the model that the plan was made for.");
  }
  const auto requireDivides = [&](const Strategy& s, const std::string& owner) {
    if (plan.frame.samples() % s.data == 0) return;
    fail(owner, " cuts a micro-batch of ", plan.frame.samples(), " samples over ", s.data,
         " data ranks. Make the micro-batch a multiple of that.");
  };
  requireDivides(plan.embedding, "the embedding");
  for (size_t i = 0; i < plan.layers.size(); ++i) requireDivides(plan.layers[i], cat("layer ", i));
}

}  // namespace

Estimate estimatePlan(const Model& model, const Hardware& cluster, const LayerPlan& plan) {
  requireSuits(model, plan);
  const Hardware hardware = cluster.forRanks(plan.ranks);
  const Frame& frame = plan.frame;
  const PipelineCost pipeline(model, hardware, plan.ranks, frame);
  Estimate estimate{.stages = std::vector<Bytes>(frame.stages)};
  std::vector<LayerCost> totals(frame.stages);
  const auto add = [&](int stage, int layer, const LayerCost& cost, double inFlight) {
    totals[stage].perMicroBatch.add(cost.perMicroBatch);
    totals[stage].perStep.add(cost.perStep);
    Bytes& bytes = estimate.stages[stage];
    bytes[Memory::kStates] += 1.0 * wholeBytes(cost.states);
    bytes[Memory::kActivations] += 1.0 * wholeBytes(cost.activations * inFlight);
    bytes[Memory::kScratch] = std::max<double>(bytes[Memory::kScratch], wholeBytes(cost.scratch));
    estimate.items.push_back(
        {stage, layer, cost.perMicroBatch.total(), cost.perStep.total(), 1.0 * cost.bytes(inFlight)});
  };
  const auto reshard = [&](int stage, const Strategy& from, const Strategy& to) {
    totals[stage].perMicroBatch[Time::kReshard] += pipeline.reshard(layoutOf(from), layoutOf(to));
  };
  for (int stage = 0; stage < frame.stages; ++stage) {
    add(stage, Item::kNoLayer, pipeline.overhead(stage, plan.embedding), 1);
    estimate.stages[stage][Memory::kReserved] = static_cast<double>(hardware.reservedBytes);
  }
  reshard(0, plan.embedding, plan.layers.front());
  reshard(frame.stages - 1, plan.layers.back(), plan.embedding);
  int previousChunk = -1;
  for (const LayerRun& run : layerRuns(plan)) {
    const int stage = run.chunk % frame.stages;
    if (run.chunk == previousChunk) reshard(stage, plan.layers[run.first - 1], run.strategy);
    previousChunk = run.chunk;
    LayerCost cost;
    for (int layer = run.first; layer < run.first + run.count; ++layer) {
      if (layer == run.first || model.layers[layer] != model.layers[layer - 1])
        cost = layerCost(model.types[model.layers[layer]], run.strategy, pipeline.workload());
      add(stage, layer, cost, pipeline.inFlight(stage));
    }
  }

  std::vector<double> loads(totals.size());
  std::ranges::transform(totals, loads.begin(), [&](const LayerCost& stage) { return stage.load(pipeline); });
  // The parts are those of the average rank; the bubble is the time that it waits.
  for (const LayerCost& stage : totals) {
    estimate.time.add(stage.perMicroBatch, 1.0 * frame.microBatches / frame.stages);
    estimate.time.add(stage.perStep, 1.0 / frame.stages);
  }
  if (frame.stages > 1) estimate.time[Time::kBubble] = pipeline.stepSeconds(loads) - estimate.time.total();
  return estimate;
}

}  // namespace shardwright::planner
