#pragma once

#include "planner/common/hardware.h"
#include "planner/layer_search/cost_model.h"
#include "planner/layer_search/model/model.h"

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
  Precision precision;
  int samples;       // in one micro-batch, over all data ranks
  bool accumulates;  // gradients, over several micro-batches
  Optimizer optimizer;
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

// Forward and backward, for one micro-batch of `bytes` in all on a stage of `width` ranks.
double reshardSeconds(const Hardware& hardware, Layout from, Layout to, int width, double bytes);

}  // namespace shardwright::planner
