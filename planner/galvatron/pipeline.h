#pragma once

// Minimises Galvatron's step time once the frame, the embedding and the buffer are fixed.

#include <optional>
#include <span>
#include <vector>

#include "planner/galvatron/stage_mix.h"

namespace shardwright::planner::galvatron {

struct PipelineSolution {
  double ms = 0;
  std::vector<int> ids;  // for each layer
};

double pipelineBound(const Frame& frame, std::span<const Stage> stages);
// The optimum, to one part in 1e9, if it beats the limit.
std::optional<PipelineSolution> solvePipeline(const Frame& frame, std::span<const Stage> stages,
                                              double limitMs);

}  // namespace shardwright::planner::galvatron
