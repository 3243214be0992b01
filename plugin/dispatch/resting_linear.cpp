// A linear layer whose operands already lie as its products need them, in one call and one autograd node.
//
// PyTorch's way is four operators and four nodes, and eight more operators in backward. Most are views, which
// cost the host as much as a product does. This way gives the same values, layouts and collectives, and tells
// the ranks' checks the same, so each rank may choose for itself. Only second derivatives may order
// their collectives otherwise. Any other call goes PyTorch's way.
#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/linear_ops.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/library.h>

#include "plugin/comm/check.h"
#include "plugin/dispatch/cache.h"
#include "plugin/dispatch/readings.h"
#include "plugin/layout/linear_plan.h"
#include "plugin/tensor/dry_run.h"
#include "plugin/tensor/ghost.h"

namespace shardwright::resting {
namespace {

using c10::DispatchKey;
using torch::autograd::variable_list;

// A product is a matrix. Where PyTorch's steps return a view of it, so do these, since later choices ask
// that.
struct Product {
  LayoutPtr matrix;
  ViewPlanPtr view;
};

Product productFor(const LinearPlan::Result& result, bool isView) {
  const auto& [layout, matrix] = result;
  if (!isView) return {matrix};
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::_unsafe_view", "");
  const Tensor ghost = ghostOf(matrix->shape(), denseStrides(matrix->shape(), {}), 0, at::kFloat);
  ViewPlanPtr view = planView(*traitsOf(op).entry, {op, {ghost, layout->shape()}}, matrix, false, nullptr);
  TORCH_INTERNAL_ASSERT(!view->read && view->outputs[0].layout == layout);
  return {matrix, std::move(view)};
}

struct Products : LinearPlan {
  Products(LinearPlan layouts, bool withGradients) : LinearPlan(std::move(layouts)) {
    if (!output.layout) return;
    ofOutput = productFor(output, input->dims() > 2);
    if (!withGradients) return;
    ofInput = productFor(inputGradient, input->dims() > 2);
    ofWeight = productFor(weightGradient, true);
  }
  Product ofOutput, ofInput, ofWeight;
};
using ProductsPtr = std::shared_ptr<const Products>;

// Autocast, dispatch modes, recorders and the like each have a key, and wait for PyTorch's own steps.
bool isOrdinary(const Tensor& tensor) {
  constexpr c10::DispatchKeySet kUsual({DispatchKey::Dense, kShardedKey, DispatchKey::BackendSelect,
                                        DispatchKey::ADInplaceOrView, DispatchKey::AutogradFunctionality,
                                        kFirstUseKey});
  const c10::impl::LocalDispatchKeySet local = c10::impl::tls_local_dispatch_key_set();
  const c10::DispatchKeySet unusual = (tensor.key_set() | local.included_) - local.excluded_ - kUsual;
  if (!isSharded(tensor) || unusual.highestFunctionalityKey() != DispatchKey::Undefined) return false;
  const Value& value = valueOf(tensor);
  return tensor.is_floating_point() && tensor.is_contiguous() && !tensor._fw_grad(0).defined() &&
         !value.isDetached() && !value.isIrregular() && !at::isTensorSubclassLike(value.unfetched()) &&
         !check::isOn() && !offload::inUse() && DryRun::open() == nullptr;
}

// Runs `local` as the dispatch of `mm`, or with three operands of `addmm`, would run the operator.
Tensor multiply(Stack operands, const Product& product, c10::function_ref<Tensor()> local) {
  static const auto mm = c10::Dispatcher::singleton().findSchemaOrThrow("aten::mm", ""),
                    addmm = c10::Dispatcher::singleton().findSchemaOrThrow("aten::addmm", "");
  const bool adds = operands.size() == 3;
  if (adds) operands.resize(5, 1);
  Tensor result;
  dispatchAs(traitsOf(adds ? addmm : mm), operands, [&](Invocation& /*invocation*/) {
    const std::array<int64_t, 2> strides{product.matrix->shape()[1], 1};
    auto value = c10::make_intrusive<Value>(Piece{local(), product.matrix}, strides, 0);
    if (product.view) {
      const Shape& sizes = product.view->outputs[0].layout->localShape();
      Tensor data = restrided(value->unfetched(), sizes, denseStrides(sizes, {}));
      value = c10::make_intrusive<Value>(std::move(value), product.view, 0, Tensor(), std::move(data));
    }
    result = wrap(std::move(value));
  });
  return result;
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

Tensor forward(const Products& plan, const Tensor& input, const Tensor& weight, const Tensor& bias) {
  Stack operands = bias.defined() ? Stack{bias, input, weight} : Stack{input, weight};
  return multiply(std::move(operands), plan.ofOutput, [&] {
    const Tensor term = bias.defined() ? used(bias, plan.usedBias) : Tensor();
    const Tensor left = rowsOf(input), right = turned(used(weight, plan.usedWeight));
    return term.defined() && plan.addsBias ? at::addmm(term, left, right) : left.mm(right);
  });
}

// PyTorch's steps save views, which keep their values when the operand's `.data` is assigned to.
class SavedOperand {
 public:
  void save(const Tensor& operand, bool asView) {
    variable_ = {operand, false};
    if (asView) value_ = share(valueOf(operand));
  }
  void release() {
    variable_.reset_data();
    value_.reset();
  }
  Tensor unpack(const torch::autograd::Edge& edge) const {
    Tensor operand = variable_.unpack();
    if (!value_ || (isSharded(operand) && &valueOf(operand) == value_.get())) return operand;
    operand = wrap(value_);
    if (edge.is_valid()) torch::autograd::impl::set_gradient_edge(operand, edge);
    return operand;
  }

 private:
  torch::autograd::SavedVariable variable_;
  ValuePtr value_;
};

struct LinearBackward final : torch::autograd::TraceableFunction {
  /// In the order of addmm's.
  enum Edge : uint8_t { Bias, Input, Weight };

  ProductsPtr plan;
  /// Each is saved only for the other's gradient.
  SavedOperand savedInput, savedWeight;

  std::string name() const override { return "LinearBackward"; }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    savedInput.release();
    savedWeight.release();
  }

  variable_list apply(variable_list&& gradients) override {
    const std::lock_guard lock(mutex_);
    variable_list results(3);
    const Tensor input = savedInput.unpack(next_edge(Input)), weight = savedWeight.unpack(next_edge(Weight));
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
      return multiply({dy, weight}, plan->ofInput,
                      [&] { return rowsOf(dy).mm(used(weight, plan->usedWeight)); });
    };
    const auto ofWeight = [&] {
      if (!task_should_compute_output(Weight)) return Tensor();
      if (!rests) return dy.t().mm(matrixOf(input));
      return multiply({dy, input}, plan->ofWeight, [&] { return turned(rowsOf(dy)).mm(rowsOf(input)); });
    };
    // Either may communicate, so they keep the order of PyTorch's formulas for addmm and for mm.
    if (plan->bias) results[Input] = ofInput();
    results[Weight] = ofWeight();
    if (!plan->bias) results[Input] = ofInput();
    if (task_should_compute_output(Bias)) results[Bias] = dy.sum(span(0, dy.dim() - 1));
    return results;
  }
};

ProductsPtr findPlan(const Tensor& input, const Tensor& weight, const Tensor& bias, bool tracked) {
  const auto suits = [&](const Tensor& other) {
    return isOrdinary(other) && other.dtype() == input.dtype() && other.device() == input.device();
  };
  if (!isOrdinary(input) || !suits(weight) || (bias.defined() && !suits(bias))) return nullptr;
  const std::array layouts{layoutOf(input), layoutOf(weight), bias.defined() ? layoutOf(bias) : nullptr};
  thread_local PlanCache<Products> ofTraining, ofInference;
  ProductsPtr plan = (tracked ? ofTraining : ofInference).find(CallKey(layouts), [&] {
    return std::make_shared<const Products>(planLinear(layouts[0], layouts[1], layouts[2]), tracked);
  });
  return plan->output.layout ? plan : nullptr;
}

// Checkpointing, which hooks saved tensors, needs a call to save the same when it is repeated on operands
// that lie otherwise. Anomaly detection communicates at each node. And without the node of its view, a leaf
// would get its gradient before the weight.
bool allowsOneNode(const Tensor& input) {
  return !at::SavedTensorDefaultHooks::get_hooks() && !torch::autograd::AnomalyMode::is_enabled() &&
         (input.dim() <= 2 || !input.requires_grad() || !input.is_leaf());
}

Tensor linear(c10::DispatchKeySet keys, const Tensor& input, const Tensor& weight,
              const std::optional<Tensor>& maybeBias) {
  // The steps' numbers are only sizes, and another rank may not take those steps.
  const readings::WithoutNumbers unnoted;
  const Tensor bias = maybeBias.value_or(Tensor());
  const bool tracked = at::GradMode::is_enabled() && keys.has(DispatchKey::AutogradFunctionality) &&
                       (input.requires_grad() || weight.requires_grad() || bias.requires_grad());
  ProductsPtr plan = !tracked || allowsOneNode(input) ? findPlan(input, weight, bias, tracked) : nullptr;
  if (!plan) {
    const c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER, kFirstUseKey);
    return at::_ops::linear::redispatch(keys & below, input, weight, maybeBias);
  }
  if (!tracked) return forward(*plan, input, weight, bias);

  auto node = std::make_unique<LinearBackward>();
  node->set_next_edges(torch::autograd::collect_next_edges(bias, input, weight));
  if (weight.requires_grad()) node->savedInput.save(input, input.dim() > 2);
  if (input.requires_grad()) node->savedWeight.save(weight, true);
  Tensor output = forward(*plan, input, weight, bias);
  node->plan = std::move(plan);
  internals::setHistory(output, std::move(node));
  return output;
}

}  // namespace

SHARDWRIGHT_FIRST_USE_IMPL(aten, m) { m.impl("linear", TORCH_FN(linear)); }

}  // namespace shardwright::resting
