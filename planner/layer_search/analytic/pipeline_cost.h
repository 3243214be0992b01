#pragma once

#include "planner/layer_search/analytic/layer_cost.h"

namespace shardwright::planner {

// How a frame turns the costs of layers into a step. A stage's *load* is the step time if all stages were
// like it. With p stages of v chunks and c micro-batches, the slowest stage sets the pace for c - 1/v slots,
// and each stage takes 1/v of a slot to fill and drain the pipeline.
class PipelineCost {
 public:
  PipelineCost(const Model& model, const Hardware& hardware, int ranks, const Frame& frame);

  double slots() const { return frame_.microBatches + (frame_.stages - 1.0) / frame_.interleave; }
  // The step takes slowestWeight x the largest load + sumWeight x the sum of the loads.
  double sumWeight() const { return 1 / (frame_.interleave * slots()); }
  double slowestWeight() const { return (frame_.microBatches - 1.0 / frame_.interleave) / slots(); }

  // How many micro-batches' activations the stage's layers hold at their peak.
  double inFlight(int stage) const;
  Workload workload() const {
    return {hardware_, model_.precision, frame_.samples(), frame_.microBatches > 1};
  }
  double reshard(Layout from, Layout to) const;

  // All that the stage does apart from its layers. Activations are those of the peak, not of one micro-batch.
  LayerCost overhead(int stage, const Strategy& embedding) const;

 private:
  double transfer(int fromStage) const;

  const Model& model_;
  const Hardware& hardware_;
  Frame frame_;
  int width_;
  double boundaryBytes_ = 0;  // of one micro-batch
};

}  // namespace shardwright::planner
