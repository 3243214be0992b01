// Parameters for a step that must leave no trace.
#include <ATen/core/LegacyTypeDispatch.h>

#include "plugin/operators.h"
#include "plugin/tensor/tensor.h"

namespace shardwright {
namespace {

// It shares the parameter's piece and travels like it, but has its own gradient, hooks and history.
Tensor standInFor(const Tensor& parameter) {
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  Tensor result = wrap(pieceOf(parameter), layoutOf(parameter), parameter.strides());
  const Record& from = valueOf(parameter).record();
  Record& to = valueOf(result).record();
  to.weight = from.weight;
  to.pinned = from.pinned;
  to.gradientSumType = from.gradientSumType;
  to.gatherType = from.gatherType;
  return result;
}

// The dtypes to which the parameter or its gradient is rounded on the way, as empty tensors.
std::vector<Tensor> travelTypesOf(const Tensor& parameter) {
  const Record& record = valueOf(parameter).record();
  const Tensor& piece = pieceOf(parameter);
  return {piece.new_empty({0}, record.gatherType.value_or(piece.scalar_type())),
          piece.new_empty({0}, record.gradientSumType.value_or(piece.scalar_type()))};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.def(conservative("stand_in(Tensor parameter) -> Tensor"), standInFor);
  m.def(conservative("travel_types(Tensor parameter) -> Tensor[]"), travelTypesOf);
}

}  // namespace shardwright
