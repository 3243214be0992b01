#include "ops/common/plain_targets.h"

#include "ops/common/picks.h"
#include "plugin/comm/agree.h"
#include "plugin/comm/recording.h"
#include "plugin/comm/traffic.h"
#include "plugin/training/shared_random.h"

namespace shardwright {
namespace {

// Nothing else may lead to its memory on any rank: no view, no NumPy array and no captured graph.
bool canBecomeSharded(const Tensor& plain, const Mesh& mesh) {
  constexpr c10::DispatchKeySet kWrappers({c10::DispatchKey::Python, c10::DispatchKey::Functionalize,
                                           c10::DispatchKey::FuncTorchBatched,
                                           c10::DispatchKey::FuncTorchGradWrapper});
  if (!canReadValues(mesh) || plain.key_set().has_any(kWrappers) || plain.layout() != at::kStrided ||
      !plain.is_contiguous() || (plain.requires_grad() && plain.is_leaf()) ||
      plain.is_inference() != c10::InferenceMode::is_enabled())
    return false;
  const c10::Storage& storage = plain.storage();
  const bool isAlone = storage.use_count() == 1 && storage.resizable() &&
                       storage.nbytes() == plain.nbytes() && (plain.is_cpu() || !streams::hasCaptured());
  const traffic::Diversion unlogged;
  return std::ranges::min(fromAllRanks(Shape{isAlone ? 1 : 0}, mesh))[0] == 1;
}

}  // namespace

Call withShardedTarget(const Call& call, int64_t dim, const Tensor& index, const Tensor& values) {
  const Tensor self = call.tensor(0);
  if (!isSharded(values) || values.dim() != self.dim() || dim >= self.dim() || self.numel() == 0 ||
      !self.is_floating_point() || self.device() != values.device() ||
      !isWorthPicking(self.numel() / self.size(dim)) || isDifferentiating() || isRecording())
    return call;
  const LayoutPtr given = layoutOf(values);
  const Mesh& mesh = given->mesh();
  const LayoutPtr now = pieceOn(self, mesh).layout;
  // Rows that were picked by this index go back to their places, which are taken to be spread evenly.
  Placements placements = now->placements();
  for (const int a : given->axesAlong(dim))
    if (wasReadOnHost(index) && placements[a].isWhole())
      placements[a] = Placement::along(dim, cut(mesh, a, placements, dim, self.size(dim)));
  const LayoutPtr layout = Layout::make(mesh, now->shape(), std::move(placements));
  if (!isInPlace(call)) return layout == now ? call : call.with(0, laidOut(self, layout));
  if (isSharded(self)) {
    if (layout != now && valueOf(self).isMovable())
      valueOf(self).swapIn({obtain(self, layout).clone(), layout});
    return call;
  }
  // In backward, a checkpoint runs a part of the model again.
  const bool inModel = SharedRandom::isOpen() || inBackward();
  const bool isCache = !at::GradMode::is_enabled() && given->wholeAlong(dim)->hasSplit();
  if (inModel && (layout != now || isCache) && canBecomeSharded(self, mesh)) {
    const Tensor sharded = wrap(obtain(self, layout).clone(), layout);
    self.unsafeGetTensorImpl()->shallow_copy_from(sharded.getIntrusivePtr());
  }
  return call;
}

}  // namespace shardwright
