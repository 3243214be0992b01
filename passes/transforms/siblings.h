// Linear layers that read one input, such as q, k and v, as one product.
#pragma once

#include "passes/runtime/executor.h"

namespace shardwright::passes {

/// Moves the pieces of the parameters that the graph stacks next to each other, so that stacking copies
/// nothing.
void placeSiblings(const Graph& graph, const Tensors& inputs);

}  // namespace shardwright::passes
