#pragma once

#include "planner/layer_search/analytic/layer_cost.h"

namespace shardwright::planner {

// What a frame's pipeline adds to the costs of its layers.
class PipelineCost : public Pipeline {
 public:
  PipelineCost(const Model& model, const Hardware& hardware, int ranks, const Frame& frame);

  Workload workload() const {
    return {hardware_, model_.precision, samples_, microBatches > 1, model_.optimizer};
  }
  double reshard(Layout from, Layout to) const;

  // All that the stage does apart from its layers. Activations are those of the peak, not of one micro-batch.
  LayerCost overhead(int stage, const Strategy& embedding) const;

 private:
  double transfer(int fromStage) const;

  const Model& model_;
  const Hardware& hardware_;
  int samples_;
  int width_;
  double boundaryBytes_ = 0;  // of one micro-batch
};

}  // namespace shardwright::planner
