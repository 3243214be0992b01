#pragma once

#include "planner/common/hardware.h"
#include "support/json.h"

namespace shardwright::planner {

// Fits rates, curves and links to the profiler's readings, which use the file's keys.
Hardware fitHardware(const Json& readings);

// Sets the two links from the curves, for patterns that have no curve.
void fitLinks(Hardware& hardware);

}  // namespace shardwright::planner
