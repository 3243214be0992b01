// The one call that fuse_rotary makes of x * cos + cat(-second half, first half) * sin.
#include <ATen/ATen.h>
#include <torch/library.h>

#include "ops/fused/plain_rows.h"
#include "plugin/layout/error.h"

namespace shardwright::fused {
namespace {

void addTurnedHalves(const at::Tensor& result, const at::Tensor& input, const at::Tensor& sin) {
  const at::IntArrayRef sizes = result.sizes();
  const int64_t half = sizes.back() / 2;
  float* const results = result.mutable_data_ptr<float>();
  const float *const inputs = input.const_data_ptr<float>(), *const sines = sin.const_data_ptr<float>();
  for (int64_t row = 0; row < result.numel() / sizes.back(); ++row) {
    float* const to = results + startOfRow(result, sizes, row);
    const float *const x = inputs + startOfRow(input, sizes, row), *const by =
                                                                       sines + startOfRow(sin, sizes, row);
    for (int64_t i = 0; i < half; ++i) {
      to[i] -= x[half + i] * by[i];
      to[half + i] += x[i] * by[half + i];
    }
  }
}

// Three kernels and no temporary, where the model has five and four.
at::Tensor rotary(const at::Tensor& input, const at::Tensor& cos, const at::Tensor& sin) {
  if (input.dim() == 0 || input.sym_size(-1) % 2 != 0 || cos.sym_sizes() != sin.sym_sizes() ||
      sin.dim() == 0 || sin.sym_size(-1) != input.sym_size(-1))
    refuse("rotary got an input ", input.sym_sizes(), " and angles ", cos.sym_sizes(), " and ",
           sin.sym_sizes(), ". Give all three the same even width.");
  at::Tensor result = input * cos;
  const auto loops = [](const at::Tensor& own) { return own.dtype() == at::kFloat && suitsLoop(own); };
  if (loops(result) && loops(input) && loops(sin)) {
    addTurnedHalves(result, input, sin);
    return result;
  }
  const c10::SymInt half = input.sym_size(-1) / 2;
  const auto part = [&](const at::Tensor& of, int k) { return of.narrow_symint(-1, half * k, half); };
  // Inductor makes one kernel of the model's own steps, but not of writes to views.
  if (at::isTensorSubclassLike(result)) return result + at::cat({-part(input, 1), part(input, 0)}, -1) * sin;
  part(result, 0).addcmul_(part(input, 1), part(sin, 0), -1);
  part(result, 1).addcmul_(part(input, 0), part(sin, 1));
  return result;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.def("rotary(Tensor input, Tensor cos, Tensor sin) -> Tensor", rotary);
}

}  // namespace shardwright::fused
