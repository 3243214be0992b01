// What the ranks compare when a model is called: arguments, generators, and what was done to its parameters.
#pragma once

#include "plugin/tensor/value.h"

namespace shardwright {

/// An operator has written to this parameter, from that plain tensor if it is defined. `scalars` sums the
/// logarithms of its numbers, such as a learning rate.
void noteEdit(Value& parameter, const Tensor& source, double scalars);
/// Backward has added to a parameter's earlier gradient. That was `touched` if the program has written to it.
void noteAccumulation(const Mesh& mesh, bool touched);
/// Call when the program gets a tensor's piece. If that is a parameter's, writes to it count as edits.
void watchRawEdits(const Tensor& tensor);

/// Returns `plain`, which is all of `source` or this rank's piece of it. If a loss outside the model is made
/// of it, the ranks that hold the same values compare its gradient.
Tensor comparingGradient(Tensor plain, const Tensor& source, bool isWhole);

}  // namespace shardwright
