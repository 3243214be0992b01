// Separable linear maps: along one dim, each output is a weighted sum of a few inputs, its taps.
#pragma once

#include "ops/common/halo.h"

namespace shardwright {

struct Taps {
  /// [taps, outputs] on the CPU, as int64 and float64. Without weights, the one tap is copied.
  Tensor indices, weights;
  /// See Window::anchor.
  std::function<int64_t(int64_t)> anchor;

  int64_t outputs() const { return indices.size(1); }
  bool hasWeights() const { return weights.defined(); }
};

/// Output o copies input source(o).
Taps copyingTaps(int64_t outputs, const std::function<int64_t(int64_t)>& source);

/// Output o sums the inputs in `range` and divides by `divisor`.
struct Average {
  Range range;
  int64_t divisor = 1;
};
Taps averagingTaps(int64_t outputs, const std::function<Average(int64_t)>& window);

/// Reads the taps off an operator, so that they are exactly its own. `apply` maps [rows, inputs] to
/// [rows, outputs]. No output may read an input that is further than `reach` from `centre(output)`.
Taps measuredTaps(int64_t inputs, int64_t reach, const std::function<int64_t(int64_t)>& centre,
                  const std::function<Tensor(const Tensor&)>& apply, at::ScalarType dtype);

/// Maps the last dims of a sharded tensor, one per entry of `taps`.
Tensor resample(const Tensor& input, const std::vector<Taps>& taps);
/// The transpose of resample, for an input under the given layout.
Tensor resampleBackward(const Tensor& gradient, const LayoutPtr& input, const std::vector<Taps>& taps);

}  // namespace shardwright
