#pragma once

// Galvatron's cost model (commit cea12ff), with its defects: docs/reference/galvatron.md lists them.

#include <optional>
#include <span>

#include "planner/galvatron/problem.h"
#include "planner/layer_search/search.h"

namespace shardwright::planner::galvatron {

inline constexpr double kContextMb = 1024;

// One layer, or the embedding and head of one stage.
struct Price {
  Seconds ms;         // for one micro-batch, without gradient synchronisation
  double syncMs = 0;  // what synchronisation adds
  double statesMb = 0;
  double activationMb = 0;  // for one micro-batch

  double mb(int inFlight) const { return statesMb + activationMb * inFlight; }
};

// The degree that Galvatron calls tp_sp_size.
inline int degree(const Strategy& s) { return s.tensor * s.ulysses; }

int inFlight(const Frame& frame, int stage);
Price layerPrice(const Problem& problem, const Frame& frame, const Strategy& strategy);
// Nothing where Galvatron rejects the strategy for the embedding. Middle stages cost zero.
std::optional<Price> embeddingPrice(const Problem& problem, const Frame& frame, const Strategy& strategy,
                                    int stage);
// The all-gather buffer of a plan that uses tensor parallelism and whose largest degree is given.
int64_t bufferMb(const Problem& problem, const Frame& frame, int largestDegree);
int64_t budgetMb(int64_t memoryBytes);

struct StageTime {
  double work = 0;  // one micro-batch
  // The stage's time with synchronisation, less `work`; negative where the embedding outweighs it.
  double sync = 0;
};

// The step time is the largest of these three lines in the stages' work, plus the synchronisation that
// earlier stages' work does not cover.
inline constexpr int kPipelineLines = 3;
double lineWeight(int line, const Frame& frame, int stage);
double stepMs(const Frame& frame, std::span<const StageTime> stages);

}  // namespace shardwright::planner::galvatron
