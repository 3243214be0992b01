#include "plugin/tensor/dry_run.h"

#include "plugin/layout/reading.h"
#include "plugin/tensor/ghost.h"

namespace shardwright {

Tensor pieceWithoutData(const Layout& layout, at::IntArrayRef order, at::ScalarType dtype) {
  return withoutData(layout.localShape(), denseStrides(layout.localShape(), order), dtype);
}

Tensor DryRun::read(Value& value, const LayoutPtr& layout, bool shares) {
  const auto found = std::ranges::find(operands, &value, &ValuePtr::get);
  if (found == operands.end()) return {};
  const LayoutPtr now = value.lastLayout();
  const at::ScalarType dtype = value.piece().data.scalar_type();
  if (now != layout) reads.push_back({static_cast<size_t>(found - operands.begin()), layout, shares});
  if (const LayoutPtr settled = settledFor(*now, *layout); settled != now)
    value.swapIn({pieceWithoutData(*settled, value.strides(), dtype), settled});
  return value.lastLayout() == layout ? value.piece().data
                                      : pieceWithoutData(*layout, value.strides(), dtype);
}

void DryRun::remember(const Value& value) {
  const auto found = std::ranges::find(operands, &value, &ValuePtr::get);
  if (found != operands.end()) remembered.push_back(found - operands.begin());
}

}  // namespace shardwright
