// In a pipeline, a parameter lies on the whole mesh, and the ranks of one stage own all of it. Optimizers,
// clipping and checkpoints therefore need no special case. These operators go between it and the tensor on
// the stage's own mesh, which shares its memory.
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/library.h>

#include "plugin/comm/traffic.h"
#include "plugin/layout/notation.h"
#include "plugin/operators.h"
#include "plugin/tensor/tensor.h"

namespace shardwright::model_search {
namespace {

LayoutPtr onStage(const Layout& layout, const Mesh& stage, int64_t axis) {
  Placements placements = layout.placements();
  placements.erase(placements.begin() + axis);
  placements.resize(stage.rank());
  return Layout::make(stage, layout.shape(), std::move(placements));
}

// The placements on the whole mesh, given those on a stage's. An owner of -1 stands for all stages.
std::string acrossStages(const Shape& shape, const std::string& stageName, const std::string& placements,
                         const std::string& meshName, int64_t axis, int64_t owner) {
  const Mesh& mesh = Mesh::named(meshName);
  Placements all = parseLayout(placements, Mesh::named(stageName), shape)->placements();
  const bool owned = owner >= 0 && product(shape) > 1;
  all.insert(
      all.begin() + axis,
      owned ? Placement::along(0, Split(shape[0], {{shape[0], static_cast<int>(owner)}})) : Placement{});
  all.resize(mesh.rank());
  return placementsText(*Layout::make(mesh, shape, std::move(all)));
}

Tensor stageParameter(const Tensor& parameter, const std::string& stage, int64_t axis) {
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  Tensor own =
      wrap(pieceOf(parameter), onStage(*layoutOf(parameter), Mesh::named(stage), axis), parameter.strides());
  const Record& from = valueOf(parameter).record();
  Record& to = valueOf(own).record();
  to.weight = from.weight;
  to.pinned = true;
  to.gradientSumType = from.gradientSumType;
  to.gatherType = from.gatherType;
  return own;
}

// `gradient` is that of the stage's tensor, if this stage has one. Stages that share the parameter each
// hold a part of the sum.
Tensor wholeMeshGradient(const Tensor& parameter, const std::optional<Tensor>& gradient,
                         const std::string& stage, int64_t axis) {
  const traffic::Cause cause("gradient");
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  LayoutPtr layout = layoutOf(parameter);
  const Tensor piece = gradient ? obtain(*gradient, onStage(*layout, Mesh::named(stage), axis))
                                : pieceOf(parameter).new_zeros(layout->localShape());
  if (!(*layout)[static_cast<int>(axis)].isWhole()) return wrap(piece, layout, parameter.strides());
  const Piece part{piece, layout->with(static_cast<int>(axis), Placement::pending())};
  return wrap(transfer(part, layout, valueOf(parameter).record().gradientSumType), layout,
              parameter.strides());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.def(conservative(
            "across_stages(int[] shape, str stage, str placements, str mesh, int axis, int owner) -> str"),
        acrossStages);
  m.def(conservative("stage_parameter(Tensor parameter, str stage, int axis) -> Tensor"), stageParameter);
  m.def(
      conservative("whole_mesh_gradient(Tensor parameter, Tensor? gradient, str stage, int axis) -> Tensor"),
      wholeMeshGradient);
}

}  // namespace shardwright::model_search
