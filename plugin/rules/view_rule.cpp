#include "plugin/rules/view_rule.h"

namespace shardwright {

void ViewRule::moveTo(const LayoutPtr& layout, bool always) {
  if (layout == (narrow ? narrowed : source) && !always) return;
  read = [layout, order = call.tensor(0).strides().vec()](const Piece& piece) {
    const Tensor moved = transfer(piece, layout);
    return moved.is_alias_of(piece.data) ? copyInOrder(moved, order) : inOrder(moved, order);
  };
  writeBack = [layout](const Tensor& copy, const Piece& piece) {
    putBack(piece.data, transfer({copy, layout}, piece.layout));
  };
  irregular = false;
}

LocalView ViewRule::same() const {
  return [call = call](const Tensor& piece) { return call.with(0, piece).result(); };
}

}  // namespace shardwright
