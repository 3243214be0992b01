// What the hand-written loops of fused operators have in common.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/grad_mode.h>

namespace shardwright::fused {

/// Whether a loop may read its rows straight from memory, unseen by autograd and tracers.
inline bool hasPlainRows(const at::Tensor& tensor) {
  return tensor.is_cpu() && !at::isTensorSubclassLike(tensor) && !tensor.is_neg() && tensor.numel() > 0 &&
         tensor.stride(-1) == 1 && !(tensor.requires_grad() && at::GradMode::is_enabled());
}

/// Calls `f` with the number of each row, on several threads if there is work for them.
template <class F>
void forEachRow(const at::Tensor& tensor, const F& f) {
  constexpr int64_t kElementsPerThread = 32768;
  const int64_t width = tensor.size(-1);
  at::parallel_for(0, tensor.numel() / width, kElementsPerThread / width, [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) f(row);
  });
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
