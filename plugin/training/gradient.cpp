#include "plugin/training/gradient.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include "plugin/comm/traffic.h"
#include "plugin/tensor/api.h"
#include "plugin/training/buckets.h"
#include "plugin/training/parameter_history.h"

namespace shardwright {
namespace {

using Hooks = std::vector<std::unique_ptr<torch::autograd::FunctionPreHook>>;
using torch::autograd::variable_list;

// Whether nothing but the addition to .grad will see the gradient that this backward node has for a leaf.
bool onlyAccumulates(const Tensor& leaf) {
  const auto node = torch::autograd::get_current_node();
  const auto* meta = torch::autograd::impl::get_autograd_meta(leaf);
  if (!node || at::GradMode::is_enabled() || !leaf.requires_grad() || meta->hooks_.size() > 1 ||
      meta->post_acc_grad_hooks_ || !node->pre_hooks().empty() || !node->post_hooks().empty())
    return false;
  const auto* wishes = torch::autograd::get_current_graph_task_exec_info();
  if (wishes == nullptr || wishes->empty()) return true;
  const auto wish = wishes->find(node.get());
  return wish != wishes->end() && wish->second.needed_ && !wish->second.captures_;
}

// The `F` axis along which the gradient could be scattered in a bucket, or -1.
int bucketAxis(const Layout& now, const Layout& wanted) {
  int found = -1;
  for (int a = 0; a < now.mesh().rank(); ++a) {
    const Axis& axis = now.mesh().axes[a];
    if (!wanted[a].stored || axis.size == 1) continue;
    if (found >= 0 || !now[a].isPending() || !axis.backend.bundles) return -1;
    found = a;
  }
  return found;
}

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
    const Tensor owner =
        parameter == nullptr
            ? Tensor()
            : Tensor(c10::intrusive_ptr<c10::TensorImpl,
                                        c10::UndefinedTensorImpl>::unsafe_reclaim_from_nonowning(parameter));
    if (gradient.defined() && gradient.layout() == at::kStrided) {
      result[slot] = conformed(gradient, isSharded(owner) ? owner : Tensor());
      if (!result[slot].defined()) return result;
    }
    if (owner.defined()) expectGradient(owner);
    return result;
  }

  /// Undefined if a bucket has taken the gradient, and will add it to the owner's itself.
  Tensor conformed(const Tensor& gradient, const Tensor& owner) const {
    const traffic::Cause cause("gradient");
    // A weight's gradient is summed as precisely as the weight is stored.
    if (leaf && isSharded(gradient)) valueOf(gradient).record().widenedFrom = {};
    if (!layout) return full(gradient);
    if (gradient.sizes() != at::IntArrayRef(layout->shape())) return gradient;
    if (!isSharded(gradient) && !leaf) return gradient;
    const ParameterState* state = owner.defined() ? valueOf(owner).record().parameter.get() : nullptr;
    const bool equalizes = state != nullptr && state->equalizes;
    // A CUDA graph must add to an earlier gradient where that lies, so no bucket may move it afterwards.
    const bool finishes =
        owner.defined() && owner.grad().defined() && streams::isCapturing(gradient.device());
    if (sumType && isSharded(gradient)) valueOf(gradient).record().sumType = sumType;
    const LayoutPtr now =
        isSharded(gradient) ? valueOf(gradient).layout() : Layout::whole(layout->mesh(), layout->shape());
    if (&now->mesh() != &layout->mesh() || (isSharded(gradient) && now == layout && !equalizes))
      return gradient;
    Placements placements = now->placements();
    for (int a = 0; a < std::ssize(placements); ++a) {
      const Placement& own = (*layout)[a];
      Placement& placement = placements[a];
      if (own.isSplit() ? leaf || placement.isPending() : leaf && placement.isSplit()) {
        placement = own.isSplit() ? own : Placement{};
      } else if (finishes) {
        placement = {};
      } else if (equalizes && placement.isWhole()) {
        placement = Placement::pending();  // to which only the first rank adds
      }
    }
    if (isSharded(gradient) && placements == now->placements()) return gradient;
    const LayoutPtr wanted = Layout::make(now->mesh(), now->shape(), std::move(placements));
    if (const int axis = owner.defined() ? bucketAxis(*now, *wanted) : -1;
        axis >= 0 && onlyAccumulates(owner) && scatterGradient(owner, gradient, wanted, axis))
      return {};
    Tensor result = moved(gradient, wanted);
    if (leaf) valueOf(result).record().sumType = sumType;
    return result;
  }
};

Conform* findConform(const Hooks& hooks, uint32_t slot) {
  for (const auto& hook : hooks)
    if (auto* ours = dynamic_cast<Conform*>(hook.get()); ours != nullptr && ours->slot == slot) return ours;
  return nullptr;
}

Conform* conformIn(Hooks& hooks, uint32_t slot, bool leaf) {
  Conform* hook = findConform(hooks, slot);
  if (hook != nullptr) return hook;
  // First, so that users' hooks see the finished gradient.
  hook = static_cast<Conform*>(hooks.insert(hooks.begin(), std::make_unique<Conform>())->get());
  hook->slot = slot;
  hook->leaf = leaf;
  return hook;
}

// Reads the fields directly: Tensor::grad_fn() may replay a view, which cannot be done below autograd.
void install(const Tensor& tensor, torch::autograd::AutogradMeta& meta) {
  const bool leaf = !meta.grad_fn_;
  Conform* hook = leaf ? conformIn(meta.hooks_, 0, true)
                       : conformIn(meta.grad_fn_->tensor_pre_hooks(), meta.output_nr_, false);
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

void rememberLayout(const Tensor& tensor, bool atSource) {
  auto* meta = trackedMeta(tensor);
  if (meta == nullptr || !at::GradMode::is_enabled() || !isSharded(tensor) ||
      !valueOf(tensor).lastLayout()->hasSplit())
    return;
  if (!atSource || !meta->grad_fn_ || !meta->grad_fn_->name().starts_with("ToCopyBackward"))
    return install(tensor, *meta);
  // A leaf's gradient is watched already.
  if (const auto& [node, slot] = meta->grad_fn_->next_edge(0); node && node->num_outputs() > 0)
    conformIn(node->tensor_pre_hooks(), slot, false)->layout = valueOf(tensor).lastLayout();
}

LayoutPtr gradientHint(uint32_t input) {
  const auto node = torch::autograd::get_current_node();
  if (!node || node->num_outputs() <= input || !node->next_edge(input).is_valid()) return nullptr;
  const torch::autograd::Edge& edge = node->next_edge(input);
  const Conform* hook = findConform(edge.function->tensor_pre_hooks(), edge.input_nr);
  return hook != nullptr && hook->layout && hook->layout->hasSplit() ? hook->layout : nullptr;
}

}  // namespace shardwright
