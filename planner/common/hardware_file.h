#pragma once

#include "planner/common/hardware.h"
#include "support/json.h"

namespace shardwright::planner {

Json hardwareToJson(const Hardware& hardware);
Hardware hardwareFromJson(const Json& json);

// All that is measured rather than fitted.
Hardware readMeasured(const Json& json);

}  // namespace shardwright::planner
