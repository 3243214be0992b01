#pragma once

#include <string>
#include <vector>

namespace shardwright::cli {

using Arguments = std::vector<std::string>;

// Each returns the exit status, or throws a planner::Error.
int searchCommand(Arguments arguments);
int estimateCommand(Arguments arguments);
int profileHardwareCommand(Arguments arguments);
int profileModelCommand(Arguments arguments);

}  // namespace shardwright::cli
