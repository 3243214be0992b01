#pragma once

#include <string>
#include <vector>

namespace shardwright::cli {

using Arguments = std::vector<std::string>;

// Each returns the exit status, or throws a support::Error.
int searchCommand(Arguments arguments);
int estimateCommand(Arguments arguments);
int replayCommand(Arguments arguments);

// `replay` keeps the status 1 for a program that does not fit.
inline constexpr int kReplayFailed = 2;

}  // namespace shardwright::cli
