// Summing parameters' pending gradients in buckets, during backward where that is known to pay.
//
// An `F` parameter's gradient is scattered with those of its bundle, while backward goes on with the next
// block.
//
// For the others, nobody tells us which backward pass is the last before the optimizer's step. So a bucket
// starts by itself only once the same number of passes has made up the gradient twice running, and otherwise
// when a member is first needed. Every decision rests on facts that all ranks share, never on when an object
// is collected.
#pragma once

#include "plugin/tensor/tensor.h"

namespace shardwright {

/// Gradients that travel in one message. A member whose record says that it is arriving must not be read
/// before finish().
class Bucket {
 public:
  virtual ~Bucket() = default;
  virtual void start() = 0;
  virtual void finish() = 0;
};

/// Call when backward is about to add to a parameter's gradient.
void expectGradient(const Tensor& parameter);

/// Call between two nodes of backward, if it may be long before the next gradient comes.
void collectGradients();

/// Takes over from autograd: scatters `gradient`, which is pending on `axis`, to `layout`, and adds it to the
/// parameter's. Returns false, having done nothing, if the gradient that the parameter has does not allow
/// that.
bool scatterGradient(const Tensor& parameter, const Tensor& gradient, const LayoutPtr& layout, int axis);

/// Sums the bucket that this root is in, if any.
void sumBucket(Value& root);

}  // namespace shardwright
