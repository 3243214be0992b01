// A linear layer whose operands already lie as its products need them, in one call and one autograd node.
//
// PyTorch's way is four operators and four nodes, and eight more operators in backward. Most are views, which
// cost the host as much as a product does. This way gives the same values, layouts and collectives, and tells
// the ranks' checks the same, so each rank may choose for itself. Any other call goes PyTorch's way.
#include <ATen/SavedTensorHooks.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/linear_ops.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/library.h>

#include <numeric>

#include "plugin/comm/check.h"
#include "plugin/dispatch/cache.h"
#include "plugin/dispatch/readings.h"
#include "plugin/layout/linear_plan.h"
#include "plugin/tensor/dry_run.h"

namespace shardwright::resting {
namespace {

using c10::DispatchKey;
using torch::autograd::variable_list;

using LinearPlanPtr = std::shared_ptr<const LinearPlan>;

c10::DispatchKeySet keysFor(const Tensor& tensor) {
  const c10::impl::LocalDispatchKeySet local = c10::impl::tls_local_dispatch_key_set();
  return (tensor.key_set() | local.included_) - local.excluded_;
}

// Autocast, dispatch modes, recorders and the like each have a key, and wait for PyTorch's own steps.
bool isOrdinary(const Tensor& tensor) {
  constexpr c10::DispatchKeySet kUsual({DispatchKey::Dense, kShardedKey, DispatchKey::BackendSelect,
                                        DispatchKey::ADInplaceOrView, DispatchKey::AutogradFunctionality,
                                        kFirstUseKey});
  return isSharded(tensor) &&
         (keysFor(tensor) - kUsual).highestFunctionalityKey() == DispatchKey::Undefined &&
         tensor.is_floating_point() && tensor.is_contiguous() && !tensor._fw_grad(0).defined() &&
         !valueOf(tensor).isDetached() && !valueOf(tensor).isIrregular() && !check::isOn() &&
         !offload::inUse() && DryRun::open() == nullptr;
}

// Runs `local` as the dispatch of `mm`, or with three operands of `addmm`, would run the operator. What
// stands for a view keeps its layout under a write, as that would.
Tensor asProduct(Stack operands, const LayoutPtr& layout, bool standsForView,
                 c10::function_ref<Tensor()> local) {
  static const auto mm = c10::Dispatcher::singleton().findSchemaOrThrow("aten::mm", ""),
                    addmm = c10::Dispatcher::singleton().findSchemaOrThrow("aten::addmm", "");
  const bool adds = operands.size() == 3;
  if (adds) operands.resize(5, 1);
  Tensor result;
  dispatchAs(traitsOf(adds ? addmm : mm), operands, [&](Invocation& /*invocation*/) {
    const Tensor matrix = local();
    result = wrap(layout->dims() == 2
                      ? matrix
                      : restrided(matrix, layout->localShape(), denseStrides(layout->localShape(), {})),
                  layout);
  });
  valueOf(result).record().pinned = standsForView;
  return result;
}

Tensor matrixOf(const Tensor& tensor) {
  return tensor.dim() == 2 ? tensor : tensor.reshape(asMatrix(tensor.sizes()));
}

Tensor rowsOf(const Tensor& sharded) {
  const Tensor& piece = pieceOf(sharded);
  if (piece.dim() == 2 || piece.numel() == 0 || !piece.is_contiguous()) return matrixOf(piece);
  const int64_t width = piece.size(-1);
  return restrided(piece, {piece.numel() / width, width}, {width, 1});
}

Tensor turned(const Tensor& matrix) {
  return restrided(matrix, {matrix.size(1), matrix.size(0)}, {matrix.stride(1), matrix.stride(0)});
}

Tensor used(const Tensor& parameter, const LayoutPtr& layout) {
  const Piece& own = valueOf(parameter).piece();
  return own.layout == layout ? own.data : obtain(parameter, layout);
}

Tensor forward(const LinearPlan& plan, const Tensor& input, const Tensor& weight, const Tensor& bias) {
  Stack operands = bias.defined() ? Stack{bias, input, weight} : Stack{input, weight};
  return asProduct(std::move(operands), plan.output, input.dim() > 2, [&] {
    const Tensor term = bias.defined() ? used(bias, plan.usedBias) : Tensor();
    const Tensor left = rowsOf(input), right = turned(used(weight, plan.usedWeight));
    return term.defined() && plan.addsBias ? at::addmm(term, left, right) : left.mm(right);
  });
}

struct LinearBackward final : torch::autograd::TraceableFunction {
  /// In the order of addmm's.
  enum Edge : uint8_t { Bias, Input, Weight };

  LinearPlanPtr plan;
  /// Each is saved only for the other's gradient.
  torch::autograd::SavedVariable savedInput, savedWeight;

  std::string name() const override { return "LinearBackward"; }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    savedInput.reset_data();
    savedWeight.reset_data();
  }

  variable_list apply(variable_list&& gradients) override {
    const std::lock_guard lock(mutex_);
    variable_list results(3);
    const Tensor input = savedInput.unpack(), weight = savedWeight.unpack();
    if (!gradients[0].defined()) return results;
    const auto lies = [](const Tensor& tensor, const LayoutPtr& layout) {
      return !tensor.defined() || (isOrdinary(tensor) && layoutOf(tensor) == layout);
    };
    const bool rests = !at::GradMode::is_enabled() && lies(gradients[0], plan->outputGradient) &&
                       lies(input, plan->input) && lies(weight, plan->weight);
    const Tensor dy = rests ? gradients[0] : matrixOf(gradients[0]);

    const auto ofInput = [&] {
      if (!task_should_compute_output(Input)) return Tensor();
      if (!rests) return dy.mm(weight).view(plan->input->shape());
      return asProduct({dy, weight}, plan->inputGradient, dy.dim() > 2,
                       [&] { return rowsOf(dy).mm(used(weight, plan->usedWeight)); });
    };
    const auto ofWeight = [&] {
      if (!task_should_compute_output(Weight)) return Tensor();
      if (!rests) return dy.t().mm(matrixOf(input));
      return asProduct({dy, input}, plan->weightGradient, true,
                       [&] { return turned(rowsOf(dy)).mm(rowsOf(input)); });
    };
    // Either may communicate, so they keep the order of PyTorch's formulas for addmm and for mm.
    if (plan->bias) results[Input] = ofInput();
    results[Weight] = ofWeight();
    if (!plan->bias) results[Input] = ofInput();
    if (task_should_compute_output(Bias)) {
      at::DimVector rows(dy.dim() - 1);
      std::iota(rows.begin(), rows.end(), 0);
      results[Bias] = dy.sum(rows);
    }
    return results;
  }
};

LinearPlanPtr findPlan(const Tensor& input, const Tensor& weight, const Tensor& bias) {
  const auto suits = [&](const Tensor& other) {
    return isOrdinary(other) && other.dtype() == input.dtype() && other.device() == input.device();
  };
  if (!isOrdinary(input) || !suits(weight) || (bias.defined() && !suits(bias))) return nullptr;
  const std::array layouts{layoutOf(input), layoutOf(weight), bias.defined() ? layoutOf(bias) : nullptr};
  thread_local PlanCache<LinearPlan> cache;
  LinearPlanPtr plan = cache.find(CallKey(layouts), [&] {
    return std::make_shared<const LinearPlan>(planLinear(layouts[0], layouts[1], layouts[2]));
  });
  return plan->output && !isVirtual(plan->output->mesh()) ? plan : nullptr;
}

Tensor linear(c10::DispatchKeySet keys, const Tensor& input, const Tensor& weight,
              const std::optional<Tensor>& maybeBias) {
  // The steps' numbers are only sizes, and another rank may not take those steps.
  const readings::WithoutNumbers unnoted;
  const Tensor bias = maybeBias.value_or(Tensor());
  const bool tracked = at::GradMode::is_enabled() && keysFor(input).has(DispatchKey::AutogradFunctionality) &&
                       (input.requires_grad() || weight.requires_grad() || bias.requires_grad());
  // Checkpointing needs each call to save the same when it is repeated, on operands that may lie otherwise.
  const bool savesFreely = !tracked || !at::SavedTensorDefaultHooks::get_hooks();
  LinearPlanPtr plan = savesFreely ? findPlan(input, weight, bias) : nullptr;
  if (!plan) {
    const c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER, kFirstUseKey);
    return at::_ops::linear::redispatch(keys & below, input, weight, maybeBias);
  }
  if (!tracked) return forward(*plan, input, weight, bias);

  auto node = std::make_unique<LinearBackward>();
  node->set_next_edges(torch::autograd::collect_next_edges(bias, input, weight));
  if (weight.requires_grad()) node->savedInput = {input, false};
  if (input.requires_grad()) node->savedWeight = {weight, false};
  Tensor output = forward(*plan, input, weight, bias);
  node->plan = std::move(plan);
  internals::setHistory(output, std::move(node));
  return output;
}

}  // namespace

SHARDWRIGHT_FIRST_USE_IMPL(aten, m) { m.impl("linear", TORCH_FN(linear)); }

}  // namespace shardwright::resting
