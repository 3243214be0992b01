#pragma once

#include "planner/common/hardware.h"
#include "planner/layer_search/model/model.h"
#include "planner/layer_search/search.h"

namespace shardwright::planner {

// One layer on one rank.
struct LayerCost {
  Seconds perMicroBatch;
  Seconds perStep;
  double states = 0;       // weights, gradients and the optimizer's state, in bytes
  double activations = 0;  // for one micro-batch
  double scratch = 0;      // held only while this layer runs

  double load(const Pipeline& pipeline) const {
    return pipeline.load(perMicroBatch.total(), perStep.total());
  }
  int64_t bytes(double inFlight) const;
};

// A whole number of bytes, capped so that sums over layers cannot overflow.
int64_t wholeBytes(double bytes);

struct Workload {
  const Hardware& hardware;
  const Model& model;
  int samples;                  // in one micro-batch, over all data ranks
  bool holdsGradients = false;  // whole under ZeRO-2, over several micro-batches
};

LayerCost layerCost(const LayerType& layer, const Strategy& strategy, const Workload& work);

// No strategy takes fewer rank-seconds than this per sample.
double leastSecondsPerSample(const LayerType& layer, const Hardware& hardware, Precision precision);

// Activations between layers are cut by sample and by position; two strategies that agree on both need no
// transfer between them.
struct Layout {
  int data = 1;
  int sequence = 1;
  bool operator==(const Layout&) const = default;
};
inline Layout layoutOf(const Strategy& s) { return {s.data, s.sequenceParts()}; }

// What a frame's pipeline adds to the costs of its layers.
class PipelineCost : public Pipeline {
 public:
  PipelineCost(const Model& model, const Hardware& hardware, int ranks, const Frame& frame);

  Workload workload() const { return {hardware_, model_, samples_, model_.reducesOnce && microBatches > 1}; }
  // Forward and backward, for one micro-batch.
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
