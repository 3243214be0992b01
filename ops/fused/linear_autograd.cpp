// fused_linear under autograd, under autocast and on sharded tensors.
#include <ATen/autocast_mode.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/threshold_backward.h>
#include <torch/csrc/autograd/custom_function.h>

#include "ops/common/support.h"
#include "ops/fused/linear.h"
#include "plugin/operators.h"

namespace shardwright::fused {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Bias = std::optional<Tensor>;

Stack callFused(const char* name, Stack arguments) {
  return Call{c10::Dispatcher::singleton().findSchemaOrThrow(name, ""), std::move(arguments)}.run();
}

Tensor callLinear(const Tensor& input, const Tensor& weight, const Bias& bias, std::string_view activation) {
  static const auto op = typedOperator("shardwright::fused_linear", callLinear);
  return op.call(input, weight, bias, activation);
}

// An activation needs the finished sum, so sharded operands take the steps one by one.
Tensor stepByStep(const Tensor& input, const Tensor& weight, const Bias& bias, std::string_view name) {
  const Activation activation = activationNamed(name);
  const Tensor y = at::linear(input, weight, bias);
  return activation == Activation::Relu ? y.relu() : activation == Activation::Gelu ? at::gelu(y, "tanh") : y;
}

}  // namespace

// Outside the anonymous namespace, as users see these names in grad_fn.
struct FusedLinear : torch::autograd::Function<FusedLinear> {
  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& weight, const Bias& bias,
                        const std::string& name) {
    const at::AutoDispatchBelowADInplaceOrView belowAutograd;
    const Activation activation = activationNamed(name);
    Stack results = activation == Activation::Gelu
                        ? callFused("shardwright::fused_linear_forward", {input, weight, bias, name})
                        : Stack{callLinear(input, weight, bias, name)};
    const Tensor saved = activation == Activation::None ? Tensor() : results.back().toTensor();
    context->save_for_backward({input, weight, bias.value_or(Tensor()), saved});
    context->saved_data["activation"] = name;
    return results[0].toTensor();
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list kept = context->get_saved_variables();
    const Tensor &input = kept[0], &weight = kept[1], &bias = kept[2], &saved = kept[3];
    const Activation activation = activationNamed(context->saved_data["activation"].toStringRef());
    const bool again = at::GradMode::is_enabled();
    const Tensor x = matrixOf(input);
    Tensor dy = matrixOf(gradients[0]);
    if (activation == Activation::Relu) dy = at::threshold_backward(dy, matrixOf(saved), 0);
    if (activation == Activation::Gelu)
      dy = at::gelu_backward(dy, again ? at::linear(x, weight, bias) : saved, "tanh");

    variable_list results(4);
    const bool ofWeight = context->needs_input_grad(1),
               ofBias = bias.defined() && context->needs_input_grad(2);
    if (context->needs_input_grad(0)) results[0] = dy.mm(weight).view_symint(input.sym_sizes());
    if (ofWeight && ofBias && !again && !isSharded(dy)) {
      const Stack both = callFused("shardwright::fused_linear_weight_gradient", {dy, x});
      return {results[0], both[0].toTensor(), both[1].toTensor(), Tensor()};
    }
    if (ofWeight) results[1] = dy.t().mm(x);
    if (ofBias) results[2] = dy.sum(0);
    return results;
  }
};

// Stands where `sum + bias` stood once the bias has gone into the sum: same dtype, same gradients.
struct BiasGradient : torch::autograd::Function<BiasGradient> {
  static Tensor forward(AutogradContext* context, const Tensor& sum, const Tensor& /*bias*/) {
    context->mark_dirty({sum});
    return sum;
  }
  // The engine sums a gradient down to its tensor's shape.
  static variable_list backward(AutogradContext* /*context*/, const variable_list& gradients) {
    return {gradients[0], gradients[0]};
  }
};

namespace {

Tensor trackedLinear(const Tensor& input, const Tensor& weight, const Bias& bias,
                     std::string_view activation) {
  const Tensor addend = bias.value_or(Tensor());
  const auto isBeyondFormula = [](const Tensor& tensor) {
    return tensor.defined() && (isSharded(tensor) || tensor.is_complex() || tensor._fw_grad(0).defined());
  };
  if (isBeyondFormula(input) || isBeyondFormula(weight) || isBeyondFormula(addend))
    return stepByStep(input, weight, bias, activation);
  if (at::GradMode::is_enabled() &&
      (input.requires_grad() || weight.requires_grad() || addend.requires_grad()))
    return FusedLinear::apply(input, weight, addend.defined() ? bias : std::nullopt, std::string(activation));
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  return callLinear(input, weight, bias, activation);
}

template <c10::DeviceType device>
Tensor autocastLinear(const Tensor& input, const Tensor& weight, const Bias& bias,
                      std::string_view activation) {
  const c10::impl::ExcludeDispatchKeyGuard once(
      at::autocast::get_autocast_dispatch_key_from_device_type(device));
  const auto cast = [](const auto& tensor) {
    return at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), tensor, device);
  };
  return callLinear(cast(input), cast(weight), cast(bias), activation);
}

Tensor biasGradient(const Tensor& sum, const Tensor& bias) {
  TORCH_CHECK(sum.dim() > 0 && bias.dim() > 0 && sum.size(-1) == bias.size(-1) &&
                  bias.numel() == bias.size(-1) && sum.is_floating_point() && bias.is_floating_point(),
              "[shardwright] ", describe(bias), " is no bias of floating point for the rows of ",
              describe(sum), ". Compile with promote_linear=False.");
  Tensor result = sum.to(c10::promoteTypes(sum.scalar_type(), bias.scalar_type()));
  while (result.dim() < bias.dim()) result = result.unsqueeze(0);
  return at::GradMode::is_enabled() && bias.requires_grad() ? BiasGradient::apply(result, bias) : result;
}

SHARDWRIGHT_RULES(fusedLinear) {
  kernel({"shardwright::fused_linear"}, [](const Call& call) {
    return Stack{
        stepByStep(call.tensor(0), call.tensor(1), call[2].toOptional<Tensor>(), call[3].toStringView())};
  }).declares([](Rule& r) {
    r.einsum("... k, n k, ~n -> ... n").addend(2).setKind(r.named("k"), Factor::Kind::Sum);
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.impl("fused_linear", c10::DispatchKey::Autograd, trackedLinear);
  m.impl("fused_linear", c10::DispatchKey::AutocastCPU, autocastLinear<at::kCPU>);
  m.impl("fused_linear", c10::DispatchKey::AutocastCUDA, autocastLinear<at::kCUDA>);
  m.def(conservative("bias_gradient(Tensor sum, Tensor bias) -> Tensor"), biasGradient);
}

}  // namespace shardwright::fused
