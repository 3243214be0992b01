// Linear algebra, distances and Fourier transforms, which keep the splits of the dims that they do not touch.
#include <ranges>

#include "ops/common/support.h"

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

// The result has the operand on a diagonal, as the gradient of taking that diagonal does.
void diagonalMatrix(Rule& r) {
  const int64_t count =
      r.call().given("input_sizes") ? std::ssize(r.call().ints("input_sizes")) : r.dims(0) + 1;
  if (!r.require(count > 1)) return;
  const Shape ends{r.call().dim("dim1", count), r.call().dim("dim2", count)};
  const Dims dims = wholeAt(r.factors(count), ends);
  r.in(0, pick(dims, otherDims(ends, count))).sizes("input_sizes", dims).out(dims).linear(0);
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
  rule({"ormqr"}, "... _ _, ... _, ... _ _ -> ...");
  rule({"linalg_householder_product"}, "... _ _, ... _ -> ...");
  // Pivots count from 1, and CUDA's kernels do not check them.
  rule({"linalg_lu_solve", "linalg_ldl_solve"},
       [](Rule& r) { r.fills(1, 1).einsum("... _ _, ... _, ... _ _ -> ..."); });
  rule({"lu_unpack"}, [](Rule& r) { r.fills(1, 1).einsum("... _ _, ... _ -> ..."); });
  // Every rank must raise, so every rank reads all the status codes.
  kernel({"_linalg_check_errors"}, [](const Call& call) {
    return call.with(0, gathered(call.tensor(0))).run();
  }).declares(noFactors);
  rule({"linalg_cross"}, [](Rule& r) {
    const Dims dims = wholeAt(r.factors(r.dims(0)), {r.call().dim("dim", r.dims(0))});
    r.broadcast(0, dims).broadcast(1, dims).out(dims);
  });
  rule({"diag_embed", "diagonal_backward"}, diagonalMatrix);
  rule({"_cdist_forward", "_euclidean_dist"}, "... p _, ... r _ -> ... p r");
  rule({"_cdist_backward"}, "... p r, ... p _, ... r _, ... p r -> ... p").reduces("r");

  rule({"_fft_c2c", "_fft_r2c", "_fft_c2r"}, [](Rule& r) {
    keepOtherDims(r, dimsNamed(r.call(), "dim", r.dims(0)));
  }).linear();
}

}  // namespace
}  // namespace shardwright
