// Local tensors: their order in memory, and reading and writing sets of indices.
#pragma once

#include <ATen/core/Tensor.h>

#include "plugin/layout/index_set.h"

namespace shardwright {

using at::Tensor;

/// Strides of a dense tensor whose dims lie in memory in the order that `like` implies.
at::DimVector denseStrides(at::IntArrayRef sizes, at::IntArrayRef like);
Tensor emptyInOrder(at::IntArrayRef sizes, at::IntArrayRef like, const at::TensorOptions& options);
Tensor copyInOrder(const Tensor& tensor, at::IntArrayRef like);
/// Dims of one element are ignored, as are all strides of an empty tensor.
bool hasStrides(const Tensor& tensor, at::IntArrayRef strides);
/// `tensor` itself if it is dense in the order of `like`, and otherwise a copy that is.
Tensor inOrder(const Tensor& tensor, at::IntArrayRef like);
/// A view made without the dispatcher, so no autograd or recorder sees it. Nothing is checked.
Tensor restrided(const Tensor& tensor, at::IntArrayRef sizes, at::IntArrayRef strides, int64_t shift = 0);
/// Whether two elements may have one address, as after `expand` or `unfold`. In doubt it says yes.
bool mayOverlap(at::IntArrayRef sizes, at::IntArrayRef strides);
/// The elements' bytes, along a further last dim.
Tensor bytesOfElements(const Tensor& tensor);
/// For each element, whether its bits differ. So a NaN equals itself, and the two zeros differ.
Tensor differsInBits(const Tensor& one, const Tensor& other);
/// Writes a changed copy of `tensor` into it. Of elements that have one address, a changed one prevails.
void putBack(const Tensor& tensor, const Tensor& copy);
/// The elements in row-major order, without lazy conjugation or negation.
Tensor flat(const Tensor& tensor);
/// The tensor as a matrix, with all its leading dims in the rows.
inline Tensor matrixOf(const Tensor& tensor) {
  return tensor.dim() == 2 ? tensor : tensor.dim() == 1 ? tensor.unsqueeze(0) : tensor.flatten(0, -2);
}
/// `tensor` itself if each row is dense and starts at a multiple of `unit` elements, and otherwise a padded
/// copy for which that holds. Dims that are broadcast stay so.
Tensor withAlignedRows(const Tensor& tensor, int64_t unit);

/// Where the ranks own equal runs of `dim` in turn: a view whose entry q has the elements of rank q's part,
/// in their order. Otherwise undefined.
Tensor byRank(const Tensor& tensor, int64_t dim, const std::vector<IndexSet>& positions);

Tensor indexTensor(const IndexSet& set, at::Device device);
/// The part of `tensor`, which holds `held`, that `wanted` names. A view where that is possible.
Tensor take(const Tensor& tensor, const Box& held, const Box& wanted);
/// The inverse of take: writes or adds `values` into `tensor`.
void put(const Tensor& tensor, const Box& held, const Box& wanted, const Tensor& values, bool add);

}  // namespace shardwright
