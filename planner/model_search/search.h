// The search for the fastest placements on one mesh.
#pragma once

#include "planner/model_search/simulator.h"

namespace shardwright::model_search {

struct Request {
  /// The axes of one stage, outermost first.
  std::vector<ModelPlan::Axis> axes;
  Setting setting;
  Machine machine;
  /// Per input: its placements, unless they are to be searched.
  std::vector<std::optional<std::string>> inputs;
  /// With a value, all `F` parameters are kept gathered, or none.
  std::optional<bool> keepGathered;
  /// A space with no more candidates than this is enumerated.
  double enumerateUpTo = 20'000;
  /// The local search stops improving after playing so many events. Unlike a clock, this repeats exactly.
  int64_t mostWork = 20'000'000;
};

struct Found {
  /// Without the mesh and the pipeline's axis.
  ModelPlan plan;
  /// If `excess` is above 0, nothing fits, and this is the plan that needs the least memory.
  Timeline timeline;
};

Found search(const Structure& structure, const Request& request);

/// Per parameter, its placement on one axis of `ranks` when products are paired as columns and rows.
std::vector<std::string> tensorPlacements(const Structure& structure, int ranks);

}  // namespace shardwright::model_search
