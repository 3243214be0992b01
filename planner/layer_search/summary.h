// The lines that head a report, and say what was read.
#pragma once

#include <string>

#include "planner/common/hardware.h"
#include "planner/layer_search/model/model.h"

namespace shardwright::planner {

std::string summarize(const Model& model);
std::string summarize(const Hardware& hardware, int ranks);

}  // namespace shardwright::planner
