#pragma once

#include "planner/layer_search/layer_plan.h"
#include "support/json.h"

namespace shardwright::planner {

Json planToJson(const LayerPlan& plan);

// Reads our format or Galvatron's. Galvatron's older files leave out the rank count, and none says whether
// sequence parallelism is on; the arguments fill these in.
LayerPlan planFromJson(const Json& json, int ranks = 0, bool sequenceParallel = true);

// How many ranks the plan says that it is for, or 0.
int ranksOfPlan(const Json& json);

}  // namespace shardwright::planner
