// From a captured step to a plan.
#pragma once

#include "planner/model_search/model_plan.h"
#include "planner/model_search/trace.h"

namespace shardwright::model_search {

/// `options` holds the arguments of sw.plan. Returns {"plan"}, or {"refusal", "excess"} if nothing fits.
planner::Json planStep(const Trace& step, const planner::Json& options);

/// Applies a plan with a strategy for each layer, from `shardwright search` or Galvatron, to the step's
/// blocks.
ModelPlan applyLayered(const Trace& step, const planner::LayerPlan& layered);

}  // namespace shardwright::model_search
