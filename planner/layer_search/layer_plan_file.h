#pragma once

#include "planner/layer_search/layer_plan.h"
#include "support/json.h"

namespace shardwright::planner {

Json planToJson(const LayerPlan& plan);

// Galvatron's plan file. Its `default_dp_type` is what the layers use apart from ZeRO-3, or `fallback` if
// none tells. Throws if the format cannot hold the plan.
Json planToGalvatron(const LayerPlan& plan, Sharding fallback = Sharding::kZero2);

// Reads either format. Galvatron's older files leave out the rank count, and none says whether sequence
// parallelism is on; the arguments fill these in.
LayerPlan planFromJson(const Json& json, int ranks = 0, bool sequenceParallel = true);

}  // namespace shardwright::planner
