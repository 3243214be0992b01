#pragma once

// Between Galvatron's profiles and the accurate model's inputs.

#include <map>
#include <string>

#include "planner/common/hardware.h"
#include "planner/galvatron/problem.h"
#include "planner/layer_search/analytic/space.h"

namespace shardwright::planner::galvatron {

Model toModel(const Problem& problem);
// The profiles do not give the speed of memory, which prices the optimizer; an A100's stands in.
Hardware toHardware(const Problem& problem);
Space toSpace(const Problem& problem);

// Galvatron's four hardware files, by name.
std::map<std::string, Json> hardwareFiles(const Hardware& hardware);

}  // namespace shardwright::planner::galvatron
