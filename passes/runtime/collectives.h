// Collectives on plain tensors as operators, for rank graphs and for code that places its own.
#pragma once

#include "plugin/layout/layout.h"

namespace shardwright::passes {

const Axis& axisOf(const std::string& mesh, const std::string& axis);

/// A split as the operators take it: run k goes to rank k % ranks, and the list repeats until the dim ends.
/// It is empty for the cut that torch.chunk makes.
Shape runsOf(const Split& parts, int ranks);

}  // namespace shardwright::passes
