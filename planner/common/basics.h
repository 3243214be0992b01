#pragma once

// What all of the planner uses: support's words for messages, reports and files, and the limits on a problem.

#include <algorithm>
#include <functional>
#include <limits>
#include <vector>

#include "support/json.h"

namespace shardwright::planner {

using namespace support;

// What `make` gives for each item.
template <typename Items, typename Make>
auto mapped(const Items& items, Make make) {
  std::vector<std::decay_t<std::invoke_result_t<Make, decltype(*items.begin())>>> all;
  all.reserve(items.size());
  for (const auto& item : items) all.push_back(std::invoke(make, item));
  return all;
}

bool has(const auto& items, const auto& value) { return std::ranges::find(items, value) != items.end(); }

// Products of a few of these stay finite.
inline constexpr int kMostLayers = 1024;
inline constexpr int kMostRanks = 1U << 20U;
inline constexpr int kMostBatch = 1U << 20U;
inline constexpr int kMostWidth = 1U << 24U;  // any size of a model: hidden, sequence, vocabulary
inline constexpr int kMostOptimizerStates = 16;
inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

}  // namespace shardwright::planner
