// Halos: the input indices that a rank's outputs read, beyond those that it owns.
#pragma once

#include "ops/common/support.h"

namespace shardwright {

/// How one split dim of an operator's output depends on the same dim of its input.
struct Window {
  int64_t dim = 0, outputs = 0;
  /// The inputs that a non-empty range of outputs reads. They may lie outside the input, in its padding.
  std::function<Range(Range)> reads;
  /// The input whose owner computes an output. It must not decrease.
  std::function<int64_t(int64_t)> anchor;
};

/// A kernel that slides over a padded input; `extent` counts its dilation.
Window slidingWindow(int64_t dim, int64_t outputs, int64_t extent, int64_t stride, int64_t padding);
/// An anchor that spreads the outputs over the input in proportion.
std::function<int64_t(int64_t)> proportional(int64_t inputs, int64_t outputs);

class Halos {
 public:
  /// Pieces that are not one range of a window's dim are cut afresh.
  Halos(LayoutPtr input, std::vector<Window> windows);

  const LayoutPtr& input() const { return input_; }
  const std::vector<Window>& windows() const { return windows_; }
  /// `layout`, with each window's dim of the output's size and split as the outputs are.
  LayoutPtr output(const LayoutPtr& layout) const;
  /// This rank's outputs, and the inputs that they read.
  Range outputs(const Window& window) const { return output_->indices(window.dim).hull(); }
  Range reads(const Window& window) const { return readsAt(window, input_->mesh().here()); }
  Shape grownShape() const;

  /// The piece with its halos, and `fill` in the padding. Dims grow one after another, so corners arrive too.
  Tensor grow(const Tensor& piece, const at::Scalar& fill = 0) const;
  /// The gradient of grow.
  Tensor shrink(const Tensor& grown) const;

  /// Whether there is one window, it needs halos, and the pieces are long beside them. Equal on all ranks.
  bool hasLargeInterior() const;
  /// This rank's outputs, computed in parts: those that read only its own piece while the halos travel, and
  /// then those at the edges. `compute` gets a range of outputs and the inputs that it reads, padded with
  /// zeros.
  Tensor interiorFirst(const Tensor& piece, c10::function_ref<Tensor(const Tensor&, Range)> compute) const;

 private:
  Range readsAt(const Window& window, const Coordinates& at) const;
  Needs needs(const Window& window) const;
  /// Whether every rank reads exactly what it owns.
  bool isAligned(const Window& window) const;
  /// A rank's outputs before, in and after its interior.
  std::array<Range, 3> partsAt(const Window& window, const Coordinates& at) const;

  LayoutPtr input_, output_;
  std::vector<Window> windows_;
};

/// Zeros that hold the indices `to` of a dim, with the values of `tensor`, which holds `from`, where both do.
Tensor reframe(const Tensor& tensor, int64_t dim, Range from, Range to);

/// An argument such as `stride`, with one entry per spatial dim; it may be given as one for all, or be empty.
Shape perDim(const Call& call, Arg arg, int64_t dims, const Shape& otherwise = {});

}  // namespace shardwright
