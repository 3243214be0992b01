#include "plugin/tensor/stored.h"
#include <ATen/ops/zeros.h>

#include <ATen/core/LegacyTypeDispatch.h>

#include <mutex>

#include "plugin/comm/group.h"
#include "plugin/comm/observer.h"
#include "plugin/layout/error.h"
#include "plugin/tensor/parameter.h"

namespace shardwright {
namespace {

// The one axis on which the layouts differ, if all its ranks hold equally much and the gather is one call;
// else -1.
int evenAxis(const Layout& from, const Layout& to, const at::TensorOptions& options) {
  int found = -1;
  for (int a = 0; a < from.mesh().rank(); ++a) {
    if (from[a] == to[a]) continue;
    if (found >= 0) return -1;
    found = a;
  }
  const Axis& axis = from.mesh().axes[found];
  const Split& split = from[found].split;
  bool even = axis.size > 1 && from.numel() > 0 && from.axesAlong(from[found].dim).size() == 1 &&
              options.device().type() == at::Device(axis.device).type();
  for (int q = 1; q < axis.size; ++q) even &= split.count(q) == split.count(0);
  return even ? found : -1;
}

void startGather(ParameterState::Copy& copy, const Piece& piece, int axis) {
  const Tensor mine = flat(piece.data);
  copy.stacked = mine;
  if (mine.numel() == 0) return;
  const Group group(piece.layout->mesh().axes[axis]);
  // A copy that was fetched ahead may go stale, and is then dropped without a wait.
  copy.flight.start([&] { copy.stacked = group.allGather(mine, "all_gather", Group::Wait::Optional); });
}

Tensor putTogether(const Tensor& stacked, const Layout& from, const Layout& to, int axis) {
  const Placement& placement = from[axis];
  const int ranks = from.mesh().axes[axis].size;
  if (placement.dim == 0 && placement.split == Split::chunk(placement.split.size(), ranks))
    return stacked.view(to.localShape());
  const Hop hop = hopBetween(from, to, axis);
  Tensor whole = stacked.new_empty(to.localShape());
  for (int q = 0; q < ranks; ++q)
    put(whole, hop.need[0], hop.have[q],
        stacked.view({ranks, stacked.numel() / ranks})[q].view(from.localShape()), false);
  return whole;
}

Piece forTravel(Value& root) {
  const Piece& piece = root.piece();
  const SumType dtype = root.record().gatherType;
  return {dtype && piece.data.is_floating_point() ? piece.data.to(*dtype) : piece.data, piece.layout};
}

bool isCurrent(const ParameterState::Copy& copy, Value& root, const LayoutPtr& layout) {
  return copy.layout == layout && copy.stamp == root.record().stamp() && copy.held;
}

// A successor that is gone is still gathered, as zeros: another rank may not have collected it yet.
void fetchAhead(const ParameterState::Successor& next) {
  const int axis = evenAxis(*next.from, *next.to, next.options);
  if (axis < 0) return;
  const ValuePtr root = next.root.lock();
  if (!root) {
    ParameterState::Copy unused;
    return startGather(unused, {at::zeros(next.from->localShape(), next.options), next.from}, axis);
  }
  ParameterState::Copy& copy = stateOf(*root).copy;
  if (isCurrent(copy, *root, next.to)) return;
  copy = {next.to, root->record().stamp(), true};
  startGather(copy, forTravel(*root), axis);
}

// Links the parameter that was gathered last to this one, unless an optimizer's step or a change of direction
// lies between them.
void learnOrder(Value& root, const LayoutPtr& layout, const at::TensorOptions& options) {
  struct Latest {
    std::mutex mutex;
    std::shared_ptr<ParameterState> state;
    bool backward = false;
  };
  static auto* const latest = new Latest;
  const std::lock_guard lock(latest->mutex);
  const std::shared_ptr<ParameterState>& state = root.record().parameter;
  if (latest->state && latest->state != state) {
    ParameterState::Successor& next = latest->state->successors[static_cast<int>(latest->backward)];
    const bool follows = latest->backward == inBackward() && latest->state->copy.layout;
    const bool again = next.state.lock() == state && next.to == layout;
    next = {state,           c10::weak_intrusive_ptr<Value>(share(root)), root.lastLayout(), layout, options,
            follows && again};
  }
  latest->state = state;
  latest->backward = inBackward();
}

}  // namespace

Piece gatherStored(Value& root, uint8_t axes) {
  const LayoutPtr from = root.lastLayout();
  LayoutPtr layout = from;
  for (int a = 0; a < from->mesh().rank(); ++a)
    if ((axes >> a & 1) != 0 && (*from)[a].stored) layout = layout->with(a, {});
  if (layout == from) return root.piece();
  // A graph has its own passes for starting gathers early.
  if (Observer::active() != nullptr)
    return {inOrder(transfer(forTravel(root), layout).to(root.piece().data.dtype()), root.strides()), layout};

  // The copy may outlive an inference-mode block.
  const c10::InferenceMode ordinary(false);
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  ParameterState& state = stateOf(root);
  ParameterState::Copy& copy = state.copy;
  const at::TensorOptions own = root.piece().data.options();
  const at::TensorOptions options =
      root.piece().data.is_floating_point()
          ? own.dtype(root.record().gatherType.value_or(own.dtype().toScalarType()))
          : own;
  const int axis = evenAxis(*from, *layout, options);
  if (!isCurrent(copy, root, layout)) {
    copy = {layout, root.record().stamp(), true};
    if (axis >= 0) {
      startGather(copy, forTravel(root), axis);
    } else {
      copy.data = transfer(forTravel(root), layout);
    }
  }
  learnOrder(root, layout, options);
  if (const auto& next = state.successors[static_cast<int>(inBackward())]; next.confirmed) fetchAhead(next);

  copy.flight.wait();
  if (copy.stacked.defined())
    copy.data = putTogether(std::exchange(copy.stacked, Tensor()), *from, *layout, axis);
  copy.data = inOrder(copy.data.to(own.dtype()), root.strides());
  copy.held = state.keepsCopy;
  return {state.keepsCopy ? copy.data : std::exchange(copy.data, Tensor()), layout};
}

void keepGathered(const Tensor& parameter, bool keep) {
  if (!isSharded(parameter) || valueOf(parameter).record().weight != Weight::Parameter ||
      std::ranges::none_of(valueOf(parameter).lastLayout()->placements(), &Placement::stored))
    refuse(describe(parameter),
           " is no F parameter, so it has no gathered copy. Place it as F0 with sw.parallelize.");
  ParameterState& state = stateOf(valueOf(parameter));
  state.keepsCopy = keep;
  state.copy = {};
}

}  // namespace shardwright
