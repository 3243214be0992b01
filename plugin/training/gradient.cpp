#include "plugin/training/gradient.h"

#include <torch/csrc/autograd/function.h>

#include "plugin/comm/traffic.h"
#include "plugin/layout/reading.h"
#include "plugin/tensor/api.h"
#include "plugin/tensor/dry_run.h"
#include "plugin/training/buckets.h"
#include "plugin/training/parameter_history.h"

namespace shardwright {
namespace {

using internals::GradientEdge;
using internals::GradientHooks;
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
    Placements placements = gradientPlacements(*now, *layout, leaf);
    for (int a = 0; a < std::ssize(placements); ++a) {
      Placement& placement = placements[a];
      if ((*layout)[a].isSplit() || ((*now)[a].isSplit() && !placement.isPending())) continue;
      if (finishes) {
        placement = {};
      } else if (equalizes && placement.isWhole()) {
        placement = Placement::pending();  // to which only the first rank adds
      }
    }
    if (isSharded(gradient) && placements == now->placements()) return gradient;
    const LayoutPtr wanted = Layout::make(now->mesh(), now->shape(), std::move(placements));
    if (const int axis = owner.defined() ? bucketAxis(*now, *wanted) : -1;
        axis >= 0 && internals::onlyAccumulates(owner) && scatterGradient(owner, gradient, wanted, axis))
      return {};
    Tensor result = moved(gradient, wanted);
    if (leaf) valueOf(result).record().sumType = sumType;
    return result;
  }
};

Conform* findConform(const GradientHooks& hooks, uint32_t slot) {
  for (const auto& hook : hooks)
    if (auto* ours = dynamic_cast<Conform*>(hook.get()); ours != nullptr && ours->slot == slot) return ours;
  return nullptr;
}

Conform* conformIn(GradientHooks& hooks, uint32_t slot, bool leaf) {
  Conform* hook = findConform(hooks, slot);
  if (hook != nullptr) return hook;
  // First, so that users' hooks see the finished gradient.
  hook = static_cast<Conform*>(hooks.insert(hooks.begin(), std::make_unique<Conform>())->get());
  hook->slot = slot;
  hook->leaf = leaf;
  return hook;
}

void install(const Tensor& tensor, const GradientEdge& edge) {
  const bool leaf = edge.maker == nullptr;
  Conform* hook = conformIn(*edge.hooks, edge.slot, leaf);
  hook->layout = isSharded(tensor) ? valueOf(tensor).lastLayout() : nullptr;
  if (leaf && hook->layout) hook->sumType = valueOf(tensor).record().gradientSumType;
  const bool isParameter = leaf && hook->layout && valueOf(tensor).record().weight == Weight::Parameter;
  hook->parameter = isParameter ? tensor.unsafeGetTensorImpl() : nullptr;
}

}  // namespace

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

void watchGradient(const Tensor& tensor) {
  if (tensor.unsafeGetTensorImpl()->autograd_meta() == nullptr) return;
  const std::optional<GradientEdge> edge = internals::gradientEdgeOf(tensor);
  if (!edge || (isSharded(tensor) && edge->maker != nullptr) || DryRun::open() != nullptr) return;
  if (isSharded(tensor)) {
    Weight& weight = valueOf(tensor).record().weight;
    weight = std::max(weight, Weight::Leaf);
  }
  if (at::GradMode::is_enabled()) install(tensor, *edge);
}

void rememberLayout(const Tensor& tensor, bool atSource) {
  if (!at::GradMode::is_enabled() || !isSharded(tensor) || !valueOf(tensor).lastLayout()->hasSplit()) return;
  const std::optional<GradientEdge> edge = internals::gradientEdgeOf(tensor);
  if (!edge) return;
  if (DryRun* dry = DryRun::open()) return dry->remember(valueOf(tensor));
  if (!atSource || edge->maker == nullptr || !edge->maker->name().starts_with("ToCopyBackward"))
    return install(tensor, *edge);
  // A leaf's gradient is watched already.
  if (const auto& [node, slot] = edge->maker->next_edge(0); node && node->num_outputs() > 0)
    conformIn(node->tensor_pre_hooks(), slot, false)->layout = valueOf(tensor).lastLayout();
}

bool hasUsersHooks(torch::autograd::Node& node) {
  const auto isUsers = [](const auto& hook) { return dynamic_cast<Conform*>(hook.get()) == nullptr; };
  return std::ranges::any_of(node.tensor_pre_hooks(), isUsers) || !node.retains_grad_hooks().empty() ||
         !node.pre_hooks().empty() || !node.post_hooks().empty();
}

LayoutPtr gradientHint(uint32_t input) {
  if (const DryRun* dry = DryRun::open()) return dry->hints.at(input);
  const auto node = torch::autograd::get_current_node();
  if (!node || ForwardAgain::isOpen() || node->num_outputs() <= input || !node->next_edge(input).is_valid())
    return nullptr;
  const torch::autograd::Edge& edge = node->next_edge(input);
  const Conform* hook = findConform(edge.function->tensor_pre_hooks(), edge.input_nr);
  return hook != nullptr && hook->layout && hook->layout->hasSplit() ? hook->layout : nullptr;
}

}  // namespace shardwright
