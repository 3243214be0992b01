// What the files on fused attention share. Its tensors are [batch, head, sequence, feature].
#pragma once

#include <ATen/ExpandUtils.h>

#include "ops/common/support.h"

namespace shardwright {

constexpr int64_t kHead = 1, kSequence = 2, kFeature = 3;
/// The efficient kernel reads a mask's rows in vectors of this many elements.
constexpr int64_t kMaskRowUnit = 8;
inline Tensor withMasksRows(const Tensor& mask) { return withAlignedRows(mask, kMaskRowUnit); }

/// PyTorch chooses a fused kernel by the whole tensors' strides, and a piece that has moved may have others.
/// The kernels read dense rows, and write them into a result like the queries.
inline Tensor withDenseRows(const Tensor& tensor) {
  if (tensor.dim() == 0 || tensor.size(-1) <= 1) return tensor;
  const bool suits =
      tensor.stride(-1) == 1 && (tensor.is_non_overlapping_and_dense() ||
                                 at::infer_dense_strides(tensor.sizes(), tensor.strides()).back() == 1);
  return suits ? tensor : tensor.contiguous();
}

/// The order in memory of the efficient kernel's result. Its backward reads that without asking for the
/// rows' stride.
constexpr std::array<int64_t, 4> kSequenceFirst{8, 2, 4, 1};
inline Tensor sequenceFirst(const Tensor& result) { return inOrder(result, kSequenceFirst); }

/// The arguments that lie as the queries do, those that lie as the keys do, and the kernels' names for a
/// mask.
constexpr std::array kLikeQuery{"query", "out", "grad_out", "grad_out_", "logsumexp"};
constexpr std::array kLikeKey{"key", "value"};
constexpr std::array kInRows{"query", "key", "value", "out"};
constexpr std::array kMasks{"attn_mask", "attn_bias"};

/// Whether the operator is that kernel or its backward: "flash", "efficient" or "cudnn". The CPU's is none.
inline bool isAttentionKernel(const c10::OperatorHandle& op, const std::string& kind) {
  const std::string name = baseName(op), own = "_scaled_dot_product_" + kind + "_attention";
  return name == own || name == own + "_backward";
}

/// The call on one row and one head of zeros, without a mask. Without a `length`, the sequences keep theirs.
inline Call onZeros(Call call, std::optional<int64_t> length = std::nullopt) {
  for (const char* name : {"query", "key", "value"}) {
    const Tensor own = call.tensor(name);
    call[name] = own.new_zeros({1, 1, length.value_or(own.size(kSequence)), own.size(kFeature)});
  }
  for (const char* name : kMasks)
    if (call.given(name)) call[name] = IValue();
  return call;
}

/// The layout under which all ranks have an equal share of causal attention, if `queries` is in ranges that
/// are long enough to be worth the move. It is cut in multiples of `block`. Otherwise `queries` itself.
LayoutPtr balanced(const LayoutPtr& queries, int64_t block = 1);

/// Whether a mask with a row for each query is so large that no rank should hold all its rows.
bool hasLongMask(const Call& call, const Layout& queries);
/// Such a mask with its rows where the queries are, and as the numbers that the kernels add.
Tensor maskForRows(const Tensor& mask, const Layout& queries, at::ScalarType dtype);

/// For a dry run of a fused kernel, forward or backward: the moves that attention by heads makes around it.
std::optional<Stack> tradeInDryRun(const Call& call);

/// Whether the call is cuDNN's, on lengths that it refuses: one key, or in backward one query.
bool isTooThinForKernel(const Call& call);
/// The first results of such a call. The log-sum-exp is [batch, head, query].
Stack attendByFormula(const Call& call);

/// The hook for a split sequence, forward or backward: keys and values visit each rank one piece at a time.
Stack attendInRing(const Local& local, Dim sequence);
/// The hook for dropout in forward, on a piece of the batch and of the key heads.
Stack attendWithDropout(const Local& local, Dim batch, Dim head);

}  // namespace shardwright
