#pragma once

#include "planner/hardware/hardware.h"
#include "planner/support/json.h"

namespace shardwright::planner {

Json hardwareToJson(const Hardware& hardware);
Hardware hardwareFromJson(const Json& json);

// All that is measured rather than fitted.
Hardware readMeasured(const Json& json);

}  // namespace shardwright::planner
