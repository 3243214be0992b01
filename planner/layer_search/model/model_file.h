#pragma once

#include "planner/layer_search/model/model.h"
#include "support/json.h"

namespace shardwright::planner {

Json modelToJson(const Model& model);

// A layer's time is given as a fixed part and a part per sample, or as readings, which are fitted to those.
Model modelFromJson(const Json& json);

}  // namespace shardwright::planner
