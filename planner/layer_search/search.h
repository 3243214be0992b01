#pragma once

#include <vector>

#include "planner/layer_search/cost_model.h"

namespace shardwright::planner {

struct RankedPlan {
  LayerPlan plan;
  Estimate estimate;
  double throughput() const { return plan.frame.batch / estimate.time.total(); }  // samples per second
};

struct SearchResult {
  std::vector<RankedPlan> plans;  // fastest first; each is the best of its frame
  bool proven = true;
};

// The `count` best plans by throughput. If nothing fits, the Error says the least memory that would.
SearchResult search(CostModel& model, int count = 1);

[[noreturn]] void failNothingFits(int64_t leastBytes);

}  // namespace shardwright::planner
