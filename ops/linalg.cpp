// Operators on batches of matrices, signals and images, which keep the splits of the dims that they do not
// touch.
#include <ranges>

#include "ops/support.h"

namespace shardwright {
namespace {

// A right-hand side with fewer dims may be a batch of vectors, depending on its sizes.
void solve(Rule& r) {
  r.einsum("... _ _, ... _ _ -> ...").require(r.dims(0) == r.dims(1));
  // The factors have the batch of the first operand alone.
  r.require(std::ranges::equal(r.shape(0) | std::views::take(r.dims(0) - 2),
                               r.shape(1) | std::views::take(r.dims(0) - 2)));
}

void triangularSolve(Rule& r) {
  r.einsum(r.call().flag("left") ? "... _ _, ... _ n -> ... _ n" : "... _ _, ... m _ -> ... m");
}

void diagonalMatrix(Rule& r) {
  const int64_t count = r.dims(0) + 1;
  if (!r.require(count > 1)) return;
  const Shape ends{r.call().dim("dim1", count), r.call().dim("dim2", count)};
  const Dims dims = wholeAt(r.factors(count), ends);
  r.in(0, pick(dims, otherDims(ends, count))).out(dims).linear(0);
}

// Up to `count` trailing dims are the operator's own; all others are batch dims.
std::function<void(Rule&)> batchedOver(int64_t count) {
  return [=](Rule& r) {
    const int64_t dims = std::ssize(r.operands()[0].shape);
    const Dims batch = r.factors(std::max<int64_t>(dims - count, 0));
    for (const Operand& operand : r.operands()) r.in(operand.arg, batch);
    r.out(batch);
  };
}

// Channels are blocks of pixels on one side, so a split of them must keep the blocks together.
void shufflePixels(Rule& r) {
  const bool up = r.call().given("upscale_factor");
  const int64_t side = r.call().integer(1);
  if (!r.require(r.dims(0) >= 3 && side > 0)) return;
  const Dims batch = r.factors(r.dims(0) - 3), f = r.factors(3);
  const Dims deep = batch + Dims{f[0].times(side * side), f[1], f[2]};
  const Dims wide = batch + Dims{f[0], f[1].times(side), f[2].times(side)};
  r.in(0, up ? deep : wide).out(up ? wide : deep).linear(0);
}

SHARDWRIGHT_RULES(linalg) {
  rule({"linalg_cholesky_ex", "cholesky", "cholesky_inverse", "linalg_inv_ex", "_linalg_det",
        "_linalg_slogdet", "linalg_lu", "linalg_lu_factor_ex", "linalg_ldl_factor_ex", "linalg_qr", "geqrf",
        "_linalg_svd", "_linalg_eigh", "linalg_eig", "_linalg_eigvals", "linalg_matrix_exp",
        "linalg_matrix_sqrth", "linalg_polar"},
       "... _ _ -> ...");
  rule({"linalg_pinv"}, "... _ _, ..., ... -> ...");
  rule({"_linalg_solve_ex", "triangular_solve"}, solve);
  rule({"linalg_solve_triangular"}, triangularSolve);
  rule({"cholesky_solve", "_cholesky_solve_helper"}, "... _ n, ... _ _ -> ... _ n");
  rule({"linalg_lu_solve", "linalg_ldl_solve", "ormqr"}, "... _ _, ... _, ... _ _ -> ...");
  rule({"linalg_householder_product", "lu_unpack"}, "... _ _, ... _ -> ...");
  // Every rank must raise, so every rank reads all the status codes.
  kernel({"_linalg_check_errors"},
         [](const Call& call) { return call.with(0, gathered(call.tensor(0))).run(); });
  rule({"linalg_cross"}, [](Rule& r) {
    const Dims dims = wholeAt(r.factors(r.dims(0)), {r.call().dim("dim", r.dims(0))});
    r.broadcast(0, dims).broadcast(1, dims).out(dims);
  });
  rule({"diag_embed"}, diagonalMatrix);
  rule({"_cdist_forward", "_euclidean_dist"}, "... p _, ... r _ -> ... p r");
  rule({"_cdist_backward"}, "... p r, ... p _, ... r _, ... p r -> ... p").reduces("r");

  rule({"_fft_c2c", "_fft_r2c", "_fft_c2r"}, [](Rule& r) {
    keepOtherDims(r, dimsNamed(r.call(), "dim", r.dims(0)));
  }).linear();

  rule({"pixel_shuffle", "pixel_unshuffle"}, shufflePixels);
  rule({"channel_shuffle", "native_channel_shuffle"}, [](Rule& r) { keepOtherDims(r, {1}); }).linear();
  rule({"adaptive_max_pool2d", "adaptive_max_pool2d_backward", "fractional_max_pool2d_backward",
        "max_unpool2d", "col2im"},
       batchedOver(2));
  rule({"adaptive_max_pool3d", "adaptive_max_pool3d_backward", "fractional_max_pool3d_backward",
        "max_unpool3d", "im2col"},
       batchedOver(3));
  rule({"fractional_max_pool2d", "fractional_max_pool3d"}, [](Rule& r) {
    const bool batched = r.dims(0) == std::ssize(r.call().ints("output_size")) + 2;
    r.einsum(batched ? "n c, n c -> n c" : "c, _ c -> c");
  });
  rule({"grid_sampler_2d", "grid_sampler_3d", "cudnn_grid_sampler"}, "n c, n h w -> n c h w");
  rule({"grid_sampler_2d_backward", "grid_sampler_3d_backward"}, "n c h w, n c, n h w -> n c, n h w")
      .reduces("c h w");
  rule({"cudnn_grid_sampler_backward"}, "n c, n h w, n c h w -> n c, n h w").reduces("c h w");
  rule({"cudnn_affine_grid_generator", "cudnn_affine_grid_generator_backward"}, "n -> n").sizes("N", "n");
  rule({"affine_grid_generator"}, "n -> n").sizes("size", "n");
}

}  // namespace
}  // namespace shardwright
