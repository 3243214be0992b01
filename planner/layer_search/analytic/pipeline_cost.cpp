#include "planner/layer_search/analytic/pipeline_cost.h"

#include <algorithm>

namespace shardwright::planner {

PipelineCost::PipelineCost(const Model& model, const Hardware& hardware, int ranks, const Frame& frame)
    : Pipeline(frame.pipeline()),
      model_(model),
      hardware_(hardware),
      samples_(frame.samples()),
      width_(ranks / frame.stages) {
  for (const LayerType& type : model.types)
    boundaryBytes_ = std::max(boundaryBytes_, type.inputBytes * frame.samples());
}

double PipelineCost::reshard(Layout from, Layout to) const {
  return reshardSeconds(hardware_, from, to, width_, boundaryBytes_);
}

// To the next stage, or from the last back to the first. Each rank sends its share of the activations.
double PipelineCost::transfer(int fromStage) const {
  const int next = (fromStage + 1) % stages;
  const int firstRank = std::min(fromStage, next) * width_;
  const int lastRank = (std::max(fromStage, next) + 1) * width_ - 1;
  const bool oneNode = firstRank / hardware_.ranksPerNode == lastRank / hardware_.ranksPerNode;
  const Group group = oneNode ? Group{hardware_.ranksPerNode, 1} : Group{2, hardware_.ranksPerNode};
  return hardware_.seconds(Collective::kSend, group, boundaryBytes_ / width_);
}

LayerCost PipelineCost::overhead(int stage, const Strategy& embedding) const {
  const bool first = stage == 0;
  const bool last = stage == stages - 1;
  LayerCost total;
  const auto add = [&](const LayerType& type, double held) {
    const LayerCost cost = layerCost(type, embedding, workload());
    total.perMicroBatch.add(cost.perMicroBatch);
    total.perStep.add(cost.perStep);
    total.states += cost.states;
    total.activations += cost.activations * held;
    total.scratch = std::max(total.scratch, cost.scratch);
  };
  if (first && last) {
    // The head's use of tied weights comes first in backward, so their gradient is complete only at the
    // lookup.
    LayerType head = model_.head;
    head.parameters -= model_.tiedParameters;
    add(model_.embedding, 1);
    add(head, 1);
    return total;
  }
  if (first) add(model_.embedding, inFlight(stage));
  if (last) add(model_.head, schedule == Schedule::kGPipe ? microBatches : 1);
  if (first || last) {
    const double tiedBytes = model_.tiedParameters / embedding.tensor * elementBytes(model_.precision);
    total.perStep[Time::kData] +=
        hardware_.seconds(Collective::kAllReduce, {2, hardware_.oneNode ? 1 : hardware_.ranksPerNode},
                          tiedBytes / (embedding.sharding == Sharding::kNone ? 1 : embedding.replicas()));
  }
  // Each chunk sends activations on and gradients back, except at the two ends of the model.
  const int previous = (stage + stages - 1) % stages;
  total.perMicroBatch[Time::kTransfer] =
      (interleave - (last ? 1 : 0)) * transfer(stage) + (interleave - (first ? 1 : 0)) * transfer(previous);
  return total;
}

}  // namespace shardwright::planner
