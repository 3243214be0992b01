// Combining small per-rank results over the ranks that share the given factors.
#pragma once

#include "ops/common/support.h"

namespace shardwright {

/// The ranks' tensors along a new first dim, without those of ranks that hold nothing of `dims`.
struct Shares {
  Tensor values;
  std::vector<Coordinates> ranks;
  /// How many elements of `dims` each of them holds.
  Shape counts;
};
Shares shareAcross(const Local& local, const Dims& dims, const Tensor& mine);

Tensor sumAcross(const Local& local, const Dims& dims, Tensor mine);

/// The number of elements that the factors of `dims` span.
int64_t globalCount(const Local& local, const Dims& dims);

/// The mean and the mean squared deviation over all ranks, with the reduced dims kept, in at least
/// float32. `dims` are the factors among `positions` of the piece. Ranks' shares are merged as Chan et al.
/// do, so no large squares cancel.
struct Moments {
  Tensor mean, variance;
};
Moments momentsAcross(const Local& local, const Dims& dims, const Tensor& piece, const Shape& positions);

/// Batch norm's kernels take half precision beside float32 statistics on accelerators. Elsewhere it is
/// widened.
Tensor forNormKernels(const Tensor& tensor);
/// The tensor as [batch, channel, ...] with everything but `positions` in the channel, so that batch norm's
/// kernels, which make no temporaries, can work on it. Undefined if there is no such view, or the dtype is
/// not theirs.
Tensor asChannels(const Tensor& tensor, const Shape& positions);

/// The shape that sumOver gives.
Shape keptShape(const Tensor& tensor, const Shape& positions);
/// Like sum(keepdim=True), except that an empty list sums nothing.
Tensor sumOver(const Tensor& tensor, const Shape& positions);

}  // namespace shardwright
