// From a captured step to a plan.
#pragma once

#include "planner/common/training.h"
#include "planner/model_search/model_plan.h"
#include "planner/model_search/trace.h"

namespace shardwright::model_search {

/// The arguments of sw.plan. What has no value is left to the search.
struct SearchOptions {
  int64_t ranks = 1;
  /// Empty to choose the mesh too.
  std::vector<ModelPlan::Axis> mesh;
  std::optional<std::string> pipelineAxis;
  /// Placements, per parameter and per input.
  std::vector<std::optional<std::string>> pinned, inputs;
  /// Per input: whether the captured one is a micro-batch of it.
  std::vector<bool> cutInputs;
  int64_t microBatches = 1;
  planner::Schedule schedule = planner::Schedule::kOneFOneB;
  ZeroBubble zeroBubble = ZeroBubble::None;
  std::optional<double> memory, parameterMemory;
  std::optional<bool> recompute, keepGathered;
  planner::Optimizer optimizer;
  /// A file or a name; with neither, a generic host. `deviceMemory` takes the place of its memory.
  std::optional<std::string> profile, preset;
  std::optional<int64_t> deviceMemory;
  /// Without this, even a small space is searched as a large one is.
  bool enumerate = true;
  /// If nothing fits otherwise, the optimizer's state may go to the host, and then the parameters too.
  bool mayOffload = false;
};

struct SearchAnswer {
  std::optional<ModelPlan> plan;
  /// If nothing fits: the message, and the bytes by which the smallest plan is over the limits.
  std::optional<std::string> refusal;
  double excess = 0;
};

SearchAnswer planStep(const Trace& step, const SearchOptions& options);

/// Throws, naming the argument of sw.plan, unless the value lies in the range.
int requireWithin(int64_t value, int least, int most, std::string_view name);

/// A plan file of any format, for the step's model. One with a strategy for each layer is applied to the
/// step's blocks, with a warning for each part that a ModelPlan cannot express. `ranks`, which may be 0, and
/// `sequenceParallel` fill in what Galvatron's files leave out.
ModelPlan importPlan(const Trace& step, const planner::Json& file, int ranks, bool sequenceParallel);

}  // namespace shardwright::model_search
