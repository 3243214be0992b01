// The three ways in which a graph spells a linear layer: mm, addmm, and fused_linear without an activation.
#pragma once

#include "passes/ir/rewrite.h"

namespace shardwright::passes {

struct Linear {
  /// Rows by depth; columns by depth, as nn.Linear keeps it; and a vector or kNone.
  int input = kNone, weight = kNone, bias = kNone;

  Arguments arguments() const { return {Argument::of(input), Argument::of(weight), Argument::of(bias)}; }
};

/// Whether node `n` is a linear layer on matrices of floating point. `n` may be kNone.
bool isLinear(const Rewrite& graph, int n);
int inputOf(const Node& linear);
/// Its operands. If the weight has to be transposed, that is done before node `at`.
Linear linearOf(Rewrite& graph, int n, int at);
/// Inserts the product before node `n`, and returns its result.
int emitLinear(Rewrite& graph, int n, const Linear& linear);

}  // namespace shardwright::passes
