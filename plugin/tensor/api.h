// The differentiable functions behind torch.ops.shardwright.*. docs/reference/api.md describes them.
#pragma once

#include "plugin/tensor/tensor.h"

namespace shardwright {

/// A copy of a plain or sharded tensor under `layout`.
Tensor moved(const Tensor& tensor, const LayoutPtr& layout);
/// Its backward, for a tensor that lay as `from`: the gradient takes those splits.
Tensor gradientOfMove(const Tensor& gradient, const Layout& from);
/// The same, for a layout that the user chose and that writes must keep.
Tensor shard(const Tensor& tensor, const LayoutPtr& layout);

/// A sharded tensor that aliases `piece`. The piece's gradient is its part of the gradient under
/// `gradientLayout`: by default `layout` with its sums settled.
Tensor fromLocal(const Tensor& piece, const LayoutPtr& layout, LayoutPtr gradientLayout = nullptr);
/// An alias of the piece. The ranks' gradients form a tensor under `gradientLayout`, with the same default.
Tensor local(const Tensor& tensor, LayoutPtr gradientLayout = nullptr);
Tensor full(const Tensor& tensor);
/// Returns the tensor, whose piece the program may from now on write to in any way.
Tensor exposed(Tensor tensor);

}  // namespace shardwright
