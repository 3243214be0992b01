// A checkpoint's recomputation draws the numbers that forward drew. In a graph, three operators see to that:
// generator_state in forward, and enter_draws and leave_draws around the recomputation.
#pragma once

#include "passes/ir/graph.h"

namespace shardwright::passes {

/// Drops those operators where nothing is drawn between them. Returns false if backward draws elsewhere.
bool settleRepeatedDraws(Graph& graph);

}  // namespace shardwright::passes
