// The sharded tensor: a TensorImpl with the global sizes and strides, no data, and a Value as its payload.
// Nothing here is differentiable; api.h is.
#pragma once

#include "plugin/tensor/value.h"
#include "plugin/torch_internals.h"

namespace shardwright {

inline bool isSharded(const Tensor& tensor) { return tensor.defined() && tensor.key_set().has(kShardedKey); }
inline Value& valueOf(const Tensor& tensor) {
  return *static_cast<Value*>(tensor.unsafeGetTensorImpl()->get_backend_meta());
}
inline ValuePtr share(Value& value) { return ValuePtr::unsafe_reclaim_from_nonowning(&value); }
inline const Tensor& pieceOf(const Tensor& tensor) { return valueOf(tensor).piece().data; }
inline LayoutPtr layoutOf(const Tensor& tensor) { return valueOf(tensor).piece().layout; }
/// A plain tensor counts as whole.
Piece pieceOn(const Tensor& tensor, const Mesh& mesh);
/// The mesh of a call's sharded tensors.
const Mesh& meshOf(const Call& call);

/// `base` is the sharded tensor that the result is a view of, if any.
Tensor wrap(ValuePtr value, const Tensor* base = nullptr);
/// A new tensor around a piece. Its dims lie in memory as `order` implies; by default, contiguously.
Tensor wrap(const Tensor& piece, const LayoutPtr& layout, at::IntArrayRef order = {});
/// A new tensor that every rank holds all of, with the geometry of `data`.
Tensor wrapWhole(Tensor data, const Mesh& mesh);
/// Makes `tensor` what `other` is, as t_() and resize_() do. Its shallow copies stay as they were.
void rebind(const Tensor& tensor, const Tensor& other);

/// The piece under `layout`, which may alias the tensor's own. A pending sum that this settles stays settled
/// for all aliases, and consecutive calls share a gather.
Tensor obtain(const Tensor& tensor, const LayoutPtr& layout);
/// A tensor with the same value under `layout`, for reading.
Tensor laidOut(const Tensor& tensor, const LayoutPtr& layout);
/// All of the tensor, as a plain one in the order of the global strides, for reading.
Tensor gathered(const Tensor& tensor);
/// Writes a value of the same shape into a plain or sharded tensor. It may keep `piece`.
void store(const Tensor& tensor, const Piece& piece);

/// Such as "float32[8@dp,4@tp]".
std::string describe(const Tensor& tensor);

}  // namespace shardwright
