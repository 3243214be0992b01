// A recording must not run a custom operator: nothing could undo what its kernel does on the side.
#pragma once

#include "passes/ir/graph.h"

namespace shardwright::passes {

/// Whether the node is a library's or a user's operator that may do more than take a view.
bool isCustom(const Node& node);

/// Does to the stack what the call would, but with made-up results in the forms that its Meta kernel gives.
void inventResults(const c10::OperatorHandle& op, Stack& stack);

}  // namespace shardwright::passes
