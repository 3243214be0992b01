// From a captured step to a plan.
#pragma once

#include "planner/automatic/model_plan.h"
#include "planner/automatic/step.h"

namespace shardwright::automatic {

/// `options` holds the arguments of sw.plan. Returns {"plan"}, or {"refusal", "excess"} if nothing fits.
planner::Json planStep(const Step& step, const planner::Json& options);

/// Applies a plan with a strategy for each layer, from `shardwright search` or Galvatron, to the step's
/// blocks.
ModelPlan applyLayered(const Step& step, const planner::Plan& layered);

}  // namespace shardwright::automatic
