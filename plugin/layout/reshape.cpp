#include "plugin/layout/reshape.h"

#include <algorithm>

namespace shardwright {
namespace {

// The split of a dim of `to` that gives every element the owner that `placement` gives it in `from`.
std::optional<Placement> carry(const Placement& placement, const Shape& from, const Shape& to) {
  const int64_t outer = product(from, 0, placement.dim);
  const Split flat = placement.split.scaled(product(from, placement.dim + 1)).tiled(outer);
  std::optional<Placement> found;
  for (size_t d = 0; d < to.size(); ++d) {
    const std::optional<Split> rows = flat.coarsened(product(to, d + 1));
    if (!rows || !rows->withinCap() || (rows->size() != to[d] && to[d] % rows->period() != 0)) continue;
    // Several dims fit only when one rank owns everything; then stay on the corresponding dim.
    const bool corresponds = product(to, 0, d) == outer && to[d] == from[placement.dim];
    if (!found || corresponds) found = Placement::along(d, rows->slice(0, to[d]), placement.stored);
    if (corresponds) break;
  }
  return found;
}

// An even split of the result that the input can take, on the dim that it already splits if possible.
std::pair<Placement, Placement> realign(const Layout& layout, int axis, const Shape& shape,
                                        const Placements& taken) {
  std::pair<Placement, Placement> best;
  const int parts = layout.mesh().axes[axis].size;
  for (int d = 0; d < std::ssize(shape); ++d) {
    if (shape[d] < parts || std::ranges::count(taken, d, &Placement::dim) > 0) continue;
    Placement output = Placement::along(d, Split::chunk(shape[d], parts));
    std::optional<Placement> input = carry(output, shape, layout.shape());
    if (!input) continue;
    if (input->dim == layout[axis].dim) return {*input, output};
    if (best.first.isWhole()) best = {*input, output};
  }
  return best;
}

}  // namespace

Reshape planReshape(const LayoutPtr& layout, const Shape& shape) {
  if (layout->shape() == shape) return {layout, layout};
  Placements input = layout->placements(), output = input;
  std::vector<int> lost;
  for (int a = 0; a < std::ssize(input); ++a) {
    if (!input[a].isSplit()) continue;
    const auto carried = layout->numel() == 0 ? std::nullopt : carry(input[a], layout->shape(), shape);
    output[a] = carried.value_or(Placement{});
    if (!carried) lost.push_back(a);
  }
  for (const int a : lost) {
    input[a] = {};
    if (layout->numel() > 0) std::tie(input[a], output[a]) = realign(*layout, a, shape, output);
  }
  return {Layout::make(layout->mesh(), layout->shape(), std::move(input)),
          Layout::make(layout->mesh(), shape, std::move(output))};
}

}  // namespace shardwright
