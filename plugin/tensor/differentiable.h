#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace shardwright {

/// Runs `forward` below autograd, and records `backward` as the gradient with respect to `input`. Double
/// backward works if `backward` is itself made of differentiable calls. `forward` must return a new tensor.
at::Tensor differentiable(const at::Tensor& input, c10::function_ref<at::Tensor()> forward,
                          std::function<at::Tensor(const at::Tensor&)> backward);

}  // namespace shardwright
