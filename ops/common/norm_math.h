// Normalising a piece, forward and backward. Along a split dim, ranks exchange statistics instead of data.
#pragma once

#include "ops/common/statistics.h"

namespace shardwright {

/// Which dims of a piece the statistics span: those that share one weight, and those that the weight spans
/// too.
struct Span {
  Dims dims;
  Shape shared, weighted;

  Shape positions() const;
  /// The elements of all ranks that go into one statistic.
  double count(const Local& local, const Tensor& piece) const;
};

struct Normalised {
  Tensor output, mean, variance, inverseDeviation;
};

/// The weight and the bias, where defined, broadcast against the piece.
Normalised normalise(const Local& local, const Span& span, const Tensor& piece, const Tensor& weight,
                     const Tensor& bias);

/// The gradients of the input, the weight and the bias. The last two are yet to be summed over the batch.
std::array<Tensor, 3> normaliseBackward(const Local& local, const Span& span, const Tensor& gradient,
                                        const Tensor& piece, const Tensor& weight, const Tensor& mean,
                                        const Tensor& inverse);

}  // namespace shardwright
