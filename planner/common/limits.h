#pragma once

// The largest problems that the planners take. Products of a few of these stay finite.

#include <limits>

namespace shardwright::planner {

inline constexpr int kMostLayers = 1024;
inline constexpr int kMostRanks = 1U << 20U;
inline constexpr int kMostBatch = 1U << 20U;
inline constexpr int kMostWidth = 1U << 24U;  // any size of a model: hidden, sequence, vocabulary
inline constexpr int kMostOptimizerStates = 16;
inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

}  // namespace shardwright::planner
