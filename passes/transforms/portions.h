// Cutting a graph's backward part, so that autograd gets its first gradients while the rest is computed.
// Their sums can then overlap it, and they are added to earlier ones before the next take up memory.
#pragma once

#include "passes/ir/graph.h"
#include "plugin/layout/layout.h"

namespace shardwright::passes {

struct Portion {
  /// The node before which it ends.
  size_t end;
  /// Positions of the inputs whose gradients are finished by then.
  Shape inputs;
};

/// Takes the layout of each input's gradient, if it has one. Returns nothing unless a sum could overlap, and
/// all ranks cut at the same places. Every rank must call this.
std::vector<Portion> portionsOf(Graph graph, const std::vector<LayoutPtr>& gradients, const Mesh& mesh);

}  // namespace shardwright::passes
