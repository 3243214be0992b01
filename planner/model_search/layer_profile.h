// Describes a captured forward pass layer by layer, for the search that needs no model.
#pragma once

#include <map>

#include "planner/layer_search/model/model.h"
#include "planner/model_search/trace.h"

namespace shardwright::model_search {

/// The class of each block by its name, or under "" that of a model that is its own one layer.
using BlockClasses = std::map<std::string, std::string>;

/// Layers that do the same work on the same shapes are one type. The figures are for one of `batch` samples.
planner::Model profileLayers(const Trace& step, const BlockClasses& classes, int64_t batch);

}  // namespace shardwright::model_search
