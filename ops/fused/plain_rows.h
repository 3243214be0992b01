// What the hand-written loops of fused operators have in common.
#pragma once

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/grad_mode.h>

namespace shardwright::fused {

/// Whether a loop may read its rows straight from memory, unseen by autograd and tracers, and gains by that.
/// It saves only the cost of calls, so on more elements PyTorch's vectorized kernels win.
inline bool suitsLoop(const at::Tensor& tensor) {
  constexpr int64_t kMostElements = 8192;
  return tensor.is_cpu() && !at::isTensorSubclassLike(tensor) && !tensor.is_neg() && tensor.numel() > 0 &&
         tensor.numel() <= kMostElements && tensor.stride(-1) == 1 &&
         !(tensor.requires_grad() && at::GradMode::is_enabled());
}

/// Where that row of a tensor of these sizes begins in `tensor`, which may be broadcast to them.
inline int64_t startOfRow(const at::Tensor& tensor, at::IntArrayRef sizes, int64_t row) {
  int64_t start = 0;
  for (int64_t back = 2; back <= tensor.dim(); ++back) {
    const int64_t size = sizes[sizes.size() - back];
    if (tensor.size(-back) > 1) start += row % size * tensor.stride(-back);
    row /= size;
  }
  return start;
}

}  // namespace shardwright::fused
