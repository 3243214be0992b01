#pragma once

// This folder is a compatibility layer: Galvatron's files, and its cost model with a search of its own. The
// rest of the planner knows only this header, and only in layer_search/layer_plan_file.cpp.

#include "planner/layer_search/layer_plan.h"

namespace shardwright::planner {

// Galvatron's plan file. Its `default_dp_type` is what the layers use apart from ZeRO-3, or `fallback` if
// none tells. Throws if the format cannot hold the plan.
Json planToGalvatron(const LayerPlan& plan, Sharding fallback = Sharding::kZero2);

// The arguments are those of planFromJson, which also verifies the plan.
LayerPlan planFromGalvatron(const Json& json, int ranks, bool sequenceParallel);

}  // namespace shardwright::planner
