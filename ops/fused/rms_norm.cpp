// The one call that fuse_norms makes of an RMS norm's steps.
#include <ATen/ATen.h>
#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>
#include <torch/library.h>

#include <array>
#include <numeric>

#include "ops/fused/plain_rows.h"

namespace shardwright::fused {
namespace {

// Lanes let the compiler vectorize.
template <class Element, class Wide = at::opmath_type<Element>>
Wide sumOfSquares(const Element* row, int64_t width) {
  constexpr int64_t kLanes = 16;
  const auto square = [&](int64_t i) { return static_cast<Wide>(row[i]) * static_cast<Wide>(row[i]); };
  std::array<Wide, kLanes> sums{};
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes)
    for (int64_t lane = 0; lane < kLanes; ++lane) sums[lane] += square(i + lane);
  for (; i < width; ++i) sums[0] += square(i);
  return std::reduce(sums.begin(), sums.end());
}

template <class Element, class Wide = at::opmath_type<Element>>
void normaliseRows(const at::Tensor& input, const std::optional<at::Tensor>& weight, double eps,
                   const at::Tensor& result) {
  const int64_t width = input.size(-1);
  const Element* const inputs = input.const_data_ptr<Element>();
  const Element* const scales = weight ? weight->const_data_ptr<Element>() : nullptr;
  Element* const results = result.mutable_data_ptr<Element>();
  for (int64_t row = 0; row < input.numel() / width; ++row) {
    const Element* const x = inputs + startOfRow(input, input.sizes(), row);
    const Wide factor =
        1 / std::sqrt(sumOfSquares(x, width) / static_cast<Wide>(width) + static_cast<Wide>(eps));
    for (int64_t i = 0; i < width; ++i)
      results[row * width + i] = static_cast<Element>(static_cast<Wide>(x[i]) * factor *
                                                      (scales != nullptr ? static_cast<Wide>(scales[i]) : 1));
  }
}

// PyTorch has one kernel for this on CUDA, but on the CPU it takes the same steps as the model did.
at::Tensor rmsNorm(const at::Tensor& input, const std::optional<at::Tensor>& weight, double eps) {
  const int64_t width = input.size(-1);
  if (!suitsLoop(input) || (weight && !(weight->sizes() == at::IntArrayRef(width) && suitsLoop(*weight) &&
                                        weight->dtype() == input.dtype())))
    return at::rms_norm(input, width, weight, eps);
  at::Tensor result = at::empty(input.sizes(), input.options());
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
