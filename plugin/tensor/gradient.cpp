#include "plugin/tensor/gradient.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include "plugin/comm/traffic.h"
#include "plugin/tensor/api.h"
#include "plugin/tensor/buckets.h"

namespace shardwright {
namespace {

using Hooks = std::vector<std::unique_ptr<torch::autograd::FunctionPreHook>>;
using torch::autograd::variable_list;

struct Conform final : torch::autograd::FunctionPreHook {
  uint32_t slot = 0;
  /// Null for a plain tensor.
  LayoutPtr layout;
  bool leaf = false;
  SumType sumType;
  /// Set for a parameter. The hook belongs to it, so it outlives the hook.
  c10::TensorImpl* parameter = nullptr;

  variable_list operator()(const variable_list& gradients) override {
    variable_list result = gradients;
    const Tensor& gradient = gradients[slot];
    if (gradient.defined() && gradient.layout() == at::kStrided) result[slot] = conformed(gradient);
    if (parameter != nullptr)
      expectGradient(
          Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::unsafe_reclaim_from_nonowning(
              parameter)));
    return result;
  }

  Tensor conformed(const Tensor& gradient) const {
    const traffic::Cause cause("gradient");
    if (!layout) return full(gradient);
    if (gradient.sizes() != at::IntArrayRef(layout->shape())) return gradient;
    if (!isSharded(gradient)) return leaf ? moved(gradient, layout->settled()) : gradient;
    if (sumType) valueOf(gradient).record().sumType = sumType;
    const LayoutPtr now = valueOf(gradient).layout();
    if (now == layout || &now->mesh() != &layout->mesh()) return gradient;
    Placements wanted = now->placements();
    for (int a = 0; a < std::ssize(wanted); ++a) {
      const Placement& own = (*layout)[a];
      if (own.isSplit() ? leaf || wanted[a].isPending() : leaf && wanted[a].isSplit())
        wanted[a] = own.isSplit() ? own : Placement{};
    }
    if (wanted == now->placements()) return gradient;
    return moved(gradient, Layout::make(now->mesh(), now->shape(), std::move(wanted)));
  }
};

Conform* findConform(const Hooks& hooks, uint32_t slot) {
  for (const auto& hook : hooks)
    if (auto* ours = dynamic_cast<Conform*>(hook.get()); ours != nullptr && ours->slot == slot) return ours;
  return nullptr;
}

// Reads the fields directly: Tensor::grad_fn() may replay a view, which cannot be done below autograd.
void install(const Tensor& tensor, torch::autograd::AutogradMeta& meta) {
  const bool leaf = !meta.grad_fn_;
  Hooks& hooks = leaf ? meta.hooks_ : meta.grad_fn_->tensor_pre_hooks();
  const uint32_t slot = leaf ? 0 : meta.output_nr_;
  Conform* hook = findConform(hooks, slot);
  if (hook == nullptr) {
    // First, so that users' hooks see the finished gradient.
    hook = static_cast<Conform*>(hooks.insert(hooks.begin(), std::make_unique<Conform>())->get());
    hook->slot = slot;
    hook->leaf = leaf;
  }
  hook->layout = isSharded(tensor) ? valueOf(tensor).lastLayout() : nullptr;
  if (leaf && hook->layout) hook->sumType = valueOf(tensor).record().gradientSumType;
  const bool isParameter = leaf && hook->layout && valueOf(tensor).record().weight == Weight::Parameter;
  hook->parameter = isParameter ? tensor.unsafeGetTensorImpl() : nullptr;
}

torch::autograd::AutogradMeta* trackedMeta(const Tensor& tensor) {
  auto* meta = static_cast<torch::autograd::AutogradMeta*>(tensor.unsafeGetTensorImpl()->autograd_meta());
  return meta != nullptr && (meta->requires_grad_ || meta->grad_fn_) ? meta : nullptr;
}

}  // namespace

void watchGradient(const Tensor& tensor) {
  auto* meta = trackedMeta(tensor);
  if (meta == nullptr) return;
  if (isSharded(tensor)) {
    if (meta->grad_fn_) return;
    Weight& weight = valueOf(tensor).record().weight;
    weight = std::max(weight, Weight::Leaf);
  }
  if (at::GradMode::is_enabled()) install(tensor, *meta);
}

void rememberLayout(const Tensor& tensor) {
  auto* meta = trackedMeta(tensor);
  if (meta != nullptr && at::GradMode::is_enabled() && isSharded(tensor) &&
      valueOf(tensor).lastLayout()->hasSplit())
    install(tensor, *meta);
}

LayoutPtr gradientHint(uint32_t input) {
  const auto node = torch::autograd::get_current_node();
  if (!node || node->num_outputs() <= input || !node->next_edge(input).is_valid()) return nullptr;
  const torch::autograd::Edge& edge = node->next_edge(input);
  const Conform* hook = findConform(edge.function->tensor_pre_hooks(), edge.input_nr);
  return hook != nullptr && hook->layout && hook->layout->hasSplit() ? hook->layout : nullptr;
}

}  // namespace shardwright
