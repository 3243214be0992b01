#include "plugin/tensor/differentiable.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/custom_function.h>

#include "plugin/training/gradient.h"

namespace shardwright {

// Outside the anonymous namespace, as users see its name in grad_fn.
struct Transfer : torch::autograd::Function<Transfer> {
  struct Formula : torch::CustomClassHolder {
    std::function<Tensor(const Tensor&)> backward;
  };

  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& /*input*/,
                        const c10::function_ref<Tensor()>& run, const c10::intrusive_ptr<Formula>& formula) {
    context->saved_data["formula"] = IValue::make_capsule(formula);
    const at::AutoDispatchBelowADInplaceOrView belowAutograd;
    return run();
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const auto formula = context->saved_data["formula"].toCapsule();
    return {static_cast<Formula&>(*formula).backward(gradients[0]), Tensor(), Tensor()};
  }
};

Tensor differentiable(const Tensor& input, c10::function_ref<Tensor()> forward,
                      std::function<Tensor(const Tensor&)> backward) {
  if (isSharded(input) && valueOf(input).isDetached()) valueOf(input).noticeRawWrites();
  if (!input.requires_grad() || !at::GradMode::is_enabled()) {
    const at::AutoDispatchBelowADInplaceOrView belowAutograd;
    return forward();
  }
  if (isSharded(input)) watchGradient(input);
  const auto formula = c10::make_intrusive<Transfer::Formula>();
  formula->backward = std::move(backward);
  return Transfer::apply(input, forward, formula);
}

}  // namespace shardwright
