// The one call that fuse_norms makes of an RMS norm's steps.
#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/library.h>

#include <array>
#include <numeric>

#include "ops/common/support.h"

namespace shardwright::fused {
namespace {

// Lanes let the compiler vectorize, and halving keeps the rounding of a long row small.
template <class Element, class Wide = at::opmath_type<Element>>
Wide sumOfSquares(const Element* row, int64_t width) {
  constexpr int64_t kLanes = 16, kLongest = 64 * kLanes;
  if (width > kLongest)
    return sumOfSquares(row, width / 2) + sumOfSquares(row + width / 2, width - width / 2);
  const auto square = [&](int64_t i) { return static_cast<Wide>(row[i]) * static_cast<Wide>(row[i]); };
  std::array<Wide, kLanes> sums{};
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes)
    for (int64_t lane = 0; lane < kLanes; ++lane) sums[lane] += square(i + lane);
  for (; i < width; ++i) sums[0] += square(i);
  return std::reduce(sums.begin(), sums.end());
}

template <class Element, class Wide = at::opmath_type<Element>>
void normaliseRows(const Tensor& input, const std::optional<Tensor>& weight, double eps,
                   const Tensor& result) {
  constexpr int64_t kElementsPerThread = 32768;
  const int64_t width = input.size(-1);
  const Element* const from = input.const_data_ptr<Element>();
  const Element* const scales = weight ? weight->const_data_ptr<Element>() : nullptr;
  Element* const to = result.mutable_data_ptr<Element>();
  at::parallel_for(0, input.numel() / width, kElementsPerThread / width, [&](int64_t first, int64_t end) {
    for (int64_t at = first * width; at < end * width; at += width) {
      const Wide mean = sumOfSquares(from + at, width) / static_cast<Wide>(width);
      const Wide factor = 1 / std::sqrt(mean + static_cast<Wide>(eps));
      for (int64_t i = 0; i < width; ++i)
        to[at + i] = static_cast<Element>(static_cast<Wide>(from[at + i]) * factor *
                                          (scales != nullptr ? static_cast<Wide>(scales[i]) : 1));
    }
  });
}

bool isPlainOnHost(const Tensor& tensor) {
  return tensor.is_cpu() && !at::isTensorSubclassLike(tensor) && tensor.is_contiguous() && !tensor.is_neg() &&
         tensor.numel() > 0 && !(tensor.requires_grad() && at::GradMode::is_enabled());
}

// PyTorch has one kernel for this on CUDA, but on the CPU it takes the same steps as the model did.
Tensor rmsNorm(const Tensor& input, const std::optional<Tensor>& weight, double eps) {
  const int64_t width = input.size(-1);
  if (!isPlainOnHost(input) || (weight && !(isPlainOnHost(*weight) && weight->dtype() == input.dtype() &&
                                            weight->sizes() == at::IntArrayRef(width))))
    return at::rms_norm(input, width, weight, eps);
  Tensor result = at::empty(input.sizes(), input.options());
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, input.scalar_type(), "rms_norm",
                                  [&] { normaliseRows<scalar_t>(input, weight, eps, result); });
  return result;
}

}  // namespace

// Being a composite, it reaches Inductor as PyTorch's own operators.
TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.def("rms_norm(Tensor input, Tensor? weight, float eps) -> Tensor", rmsNorm);
}

}  // namespace shardwright::fused
