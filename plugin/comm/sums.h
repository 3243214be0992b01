#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/view_as_real.h>

namespace shardwright {

/// `sum.add_(term)`, but exact for complex numbers too, where add_ first multiplies by 1 + 0i and so makes
/// NaN beside an infinity.
inline at::Tensor addTerm(const at::Tensor& sum, const at::Tensor& term) {
  const bool byParts = sum.is_complex() && term.is_complex() && !sum.is_conj();
  byParts ? at::view_as_real(sum).add_(at::view_as_real(term.resolve_conj())) : sum.add_(term);
  return sum;
}

}  // namespace shardwright
