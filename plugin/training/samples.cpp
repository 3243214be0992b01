#include "plugin/training/samples.h"
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>

#include "plugin/comm/agree.h"
#include "plugin/comm/memory.h"
#include "plugin/comm/streams.h"
#include "plugin/rules/call.h"

namespace shardwright {
namespace {

// A mask's lowest number would otherwise overflow the norm.
constexpr double kLargestSketched = 1e9;
constexpr int64_t kMostCopied = 1 << 22, kMostBytesFetched = 1 << 18;

}  // namespace

bool isPlain(const Tensor& tensor) {
  constexpr c10::DispatchKeySet kWrappers(
      {kShardedKey, c10::DispatchKey::Python, c10::DispatchKey::Functionalize,
       c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::FuncTorchGradWrapper});
  return !tensor.key_set().has_any(kWrappers) && tensor.layout() == at::kStrided && !tensor.is_meta() &&
         !tensor.is_nested() && !tensor.is_quantized();
}

Tensor thinned(const Tensor& tensor) {
  const Aside aside;
  Tensor sample = tensor;
  while (sample.numel() > kMostSampled) {
    const at::IntArrayRef sizes = sample.sizes();
    const int64_t dim = std::ranges::max_element(sizes) - sizes.begin();
    sample =
        sample.slice(dim, 0, sample.size(dim), std::min<int64_t>(ceilDiv(sample.numel(), kMostSampled), 8));
  }
  return sample;
}

Tensor sampleOf(const Tensor& tensor) {
  const Aside aside;
  // A rank whose piece is empty must take part in the comparison too.
  const bool isEmpty = tensor.layout() == at::kStrided && !tensor.is_nested() && tensor.numel() == 0;
  if (!(isPlain(tensor) || isEmpty) || streams::isCapturing(tensor.device())) return {};
  return thinned(tensor).clone();
}

Tensor sketchOf(const Tensor& piece, bool exact) {
  if (piece.numel() == 0) return at::empty({0}, piece.options().dtype(at::kByte));
  if (exact || !piece.is_floating_point())
    return piece.nbytes() > kMostBytesFetched ? hashOnDevice(piece)
                                              : flat(piece).as_strided({piece.numel()}, {1}).view(at::kByte);
  const auto waves = [](const Tensor& like) {
    return at::arange(like.size(-1), like.options().dtype(at::kFloat)).sin_();
  };
  if (piece.numel() > kMostCopied && piece.dim() > 1 && piece.is_contiguous()) {
    // Logits leave no room for copies of them.
    const Tensor rows = piece.flatten(0, -2).mv(waves(piece).to(piece.dtype())).to(at::kFloat);
    const Tensor norm =
        at::linalg_vector_norm(piece, 2, {}, false, c10::promoteTypes(piece.scalar_type(), at::kFloat));
    return at::stack({norm.to(at::kFloat), waves(rows).dot(rows)});
  }
  const Tensor values = flat(piece).to(at::kFloat).clamp(-kLargestSketched, kLargestSketched);
  return at::stack({values.norm(), waves(values).mul_(values).sum()});
}

int64_t hashNow(const Tensor& tensor) {
  const Aside aside;
  if (!isPlain(tensor) || tensor.numel() == 0) return 0;
  return tensor.is_cpu() ? checksum(tensor) : hashOnDevice(tensor).item<int64_t>();
}

}  // namespace shardwright
