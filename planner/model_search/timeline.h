// From what each segment costs to a whole step: recomputation, micro-batches and pipeline stages.
#pragma once

#include <cmath>

#include "planner/common/hardware.h"
#include "planner/model_search/model_plan.h"

namespace shardwright::model_search {

/// The forward or backward pass of one segment on one micro-batch.
struct PassCost {
  double seconds = 0;
  /// Communication that can run beside computation.
  double background = 0;
  double traffic = 0;
  /// Memory at its end and at its highest, over that at its start.
  double growth = 0, peak = 0;
};

struct SegmentCost {
  PassCost forward, backward;
  /// Once in a step: summing gradients and gathering kept parameters; and the optimizer's update.
  PassCost once;
  /// Its own outputs; and all that crosses a cut after it.
  double outputBytes = 0, sentBytes = 0;
  /// The part of backward that only finds its matrices' gradients, and the gradients that this part reads.
  double weightSeconds = 0, weightBytes = 0;
  /// The gradients that its backward pass leaves, and those of them that are yet to be summed.
  double gradientGrowth = 0, pendingGradients = 0;
  /// Of the parameters that it keeps. `largest` is one piece, which sizes the optimizer's temporaries.
  double parameters = 0, gradients = 0, largest = 0;
  /// Frozen parameters count for this one too.
  double largestPiece = 0;
  /// Its `F` parameters when gathered, where a backend gathers them together.
  double bundled = 0;
  bool isBlock = false, canCut = false;
};

struct StepCost {
  std::vector<SegmentCost> segments;
  /// What every stage holds.
  SegmentCost shared;
  double inputBytes = 0;
};

struct Setting {
  planner::Pipeline pipeline;
  ZeroBubble zeroBubble = ZeroBubble::None;
  /// The ranks along the pipeline.
  planner::Group pipelineGroup;
  double memory = INFINITY, parameterMemory = INFINITY;
  /// Without a value, as few blocks are recomputed as the memory allows.
  std::optional<bool> recompute;
  /// The optimizer's bytes for each byte of gradient, and the temporaries that it needs to update a piece.
  double optimizerShare = 2;
  bool offloadsOptimizer = false, offloadsParameters = false;
};

struct Timeline {
  Prediction prediction;
  /// Bytes over the two limits, and the most parameter bytes, on any rank.
  double excess = 0, mostParameters = 0;
  /// Per stage, the segment after its last.
  std::vector<int> ends;
  /// Per rank of the pipeline, how many of its first blocks are recomputed.
  std::vector<int> recomputed;
};

/// Stages get about equal time; with `exact`, the division is the fastest of those least over the limits.
/// Where a rank has several stages, it is only one that no move of a single cut improves.
Timeline schedule(const StepCost& cost, const Setting& setting, const planner::Hardware& hardware,
                  bool exact);

}  // namespace shardwright::model_search
