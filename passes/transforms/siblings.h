// What the two halves of merge_products share.
#pragma once

#include "passes/ir/product.h"

namespace shardwright::passes {

/// One of the linear layers that read one input.
struct Sibling {
  int node;
  Linear linear;
};

/// Inserts their weights or their biases as one tensor before node `n`.
int emitStacked(Rewrite& graph, int n, const std::vector<Sibling>& siblings, int Linear::* operand);

/// Makes one product for the gradient of their input, and one for those of their weights, where it can.
void mergeGradients(Rewrite& graph, const std::vector<Sibling>& siblings);

}  // namespace shardwright::passes
