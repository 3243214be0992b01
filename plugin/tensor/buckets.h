// Summing parameters' pending gradients in buckets, during backward where that is known to pay.
//
// Nobody tells us which backward pass is the last before the optimizer's step. So a bucket starts by itself
// only once the same number of passes has made up the gradient twice running, and otherwise when a member is
// first needed. Every decision rests on facts that all ranks share, never on when an object is collected.
#pragma once

#include "plugin/tensor/tensor.h"

namespace shardwright {

/// Call when backward is about to add to a parameter's gradient.
void expectGradient(const Tensor& parameter);

/// Sums the bucket that this root is in, if any.
void sumBucket(Value& root);

}  // namespace shardwright
