// Operators that are taken over above autograd, on the key that only sharded tensors have, because PyTorch's
// own code for them reads memory or builds a whole tensor. Their steps are differentiated as usual.
#include <ATen/ops/_fft_c2c.h>
#include <ATen/ops/_fft_r2c.h>
#include <ATen/ops/_pack_padded_sequence.h>
#include <ATen/ops/_pad_circular.h>
#include <ATen/ops/adaptive_avg_pool2d_native.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/one_hot_native.h>
#include <ATen/ops/real.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "ops/common/support.h"
#include "plugin/tensor/api.h"
#include "plugin/training/gradient.h"

namespace shardwright {
namespace {

Tensor padCircularly(const Tensor& self, at::IntArrayRef amounts) {
  const Tensor checked = [&] {
    const c10::impl::ExcludeDispatchKeyGuard unseenByModes(c10::python_ks);
    return at::_pad_circular(at::empty(self.sizes(), at::kMeta), amounts);
  }();
  Tensor result = self;
  for (size_t k = 0; k < amounts.size(); k += 2) {
    const int64_t dim = self.dim() - 1 - static_cast<int64_t>(k / 2), before = amounts[k],
                  after = amounts[k + 1];
    const Tensor kept =
        result.slice(dim, std::max<int64_t>(-before, 0), self.size(dim) - std::max<int64_t>(-after, 0));
    // Where the other end is cropped, what is kept may have to go round more than once.
    const int64_t length = kept.size(dim);
    if (checked.numel() == 0 && length == 0)
      return self.flatten().slice(0, 0, 0).reshape(checked.sizes()).clone();
    TORCH_CHECK(length > 0 || std::max(before, after) <= 0,
                "[shardwright] this circular padding crops all of dim ", dim,
                ", so there is nothing to repeat. Crop less.");
    std::vector<Tensor> parts{kept};
    for (int64_t rest = before; rest > 0; rest -= length)
      parts.insert(parts.begin(), kept.slice(dim, std::max<int64_t>(length - rest, 0)));
    for (int64_t rest = after; rest > 0; rest -= length) parts.push_back(kept.slice(dim, 0, rest));
    result = at::cat(parts, dim);
  }
  if (amounts.empty()) return self.clone();
  return result.sizes() == checked.sizes() ? result : result.reshape(checked.sizes()).clone();
}

std::vector<Tensor> splitAtIndices(const Tensor& self, const Tensor& where, int64_t dim) {
  const Tensor indices = full(where);
  const std::vector<Tensor> ghosts = at::empty(self.sizes(), at::kMeta).tensor_split(indices, dim);
  if (indices.dim() == 0) return self.tensor_split(std::ssize(ghosts), dim);
  const Tensor dense = indices.contiguous();
  return self.tensor_split(at::IntArrayRef(dense.const_data_ptr<int64_t>(), dense.numel()), dim);
}

// PyTorch's formula pads the gradient of a one-sided transform in a plain tensor. This is the same otherwise.
struct OneSidedTransform : torch::autograd::Function<OneSidedTransform> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& self, const Shape& dims,
                        int64_t normalization) {
    context->save_for_backward({self});
    context->saved_data["dims"] = dims;
    context->saved_data["normalization"] = normalization;
    return at::_fft_r2c(self, dims, normalization, true);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const Tensor self = context->get_saved_variables()[0];
    const Shape dims = context->saved_data["dims"].toIntVector();
    Shape amounts(2 * (self.dim() - dims.back()));
    amounts.back() = self.size(dims.back()) - gradients[0].size(dims.back());
    const Tensor both = at::constant_pad_nd(gradients[0], amounts);
    return {at::real(at::_fft_c2c(both, dims, context->saved_data["normalization"].toInt(), false)), {}, {}};
  }
};

Tensor transformReal(const Tensor& self, at::IntArrayRef dims, int64_t normalization, bool onesided) {
  if (onesided && !dims.empty() && self.requires_grad() && at::GradMode::is_enabled() &&
      !self._fw_grad(0).defined() && valueOf(self).layout()->hasSplit()) {
    watchGradient(self);
    return OneSidedTransform::apply(self, dims.vec(), normalization);
  }
  const c10::impl::ExcludeDispatchKeyGuard once(kFirstUseKey);
  return at::_fft_r2c(self, dims, normalization, onesided);
}

// PyTorch's formula for tensor subclasses follows the input's order in memory, and its usual one does not.
Tensor oneHot(const Tensor& self, int64_t classes) { return at::native::one_hot(self, classes).contiguous(); }

// PyTorch takes this mean too, but puts its channels last by as_strided_, whose backward would gather.
Tensor poolAdaptively(const Tensor& self, at::IntArrayRef sizes) {
  if (sizes == at::IntArrayRef({1, 1}) && self.dim() == 4 && self.numel() > 0 &&
      self.suggest_memory_format() == at::MemoryFormat::ChannelsLast)
    return self.mean({-1, -2}).view({self.size(0), 1, 1, self.size(1)}).permute({0, 3, 1, 2});
  return at::native::adaptive_avg_pool2d_symint(self, c10::fromIntArrayRefSlow(sizes));
}

// The lengths, and the batch sizes that come of them, are read on the host.
std::tuple<Tensor, Tensor> packSequence(const Tensor& input, const Tensor& lengths, bool batchFirst) {
  const auto [data, batchSizes] = at::_pack_padded_sequence(full(input), full(lengths).cpu(), batchFirst);
  if (!isSharded(input)) return {data, batchSizes};
  return {moved(data, Layout::whole(layoutOf(input)->mesh(), data.sizes().vec())), batchSizes};
}

}  // namespace

// The planner captures a step on plain tensors, and must see these steps there too.
TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.def("pad_circular(Tensor x, int[] pad) -> Tensor", padCircularly);
}

SHARDWRIGHT_FIRST_USE_IMPL(aten, m) {
  m.impl("_pad_circular", padCircularly);
  m.impl("tensor_split.tensor_indices_or_sections", splitAtIndices);
  m.impl("one_hot", oneHot);
  m.impl("adaptive_avg_pool2d", poolAdaptively);
  m.impl("_fft_r2c", transformReal);
  m.impl("_pack_padded_sequence", packSequence);
}

}  // namespace shardwright
