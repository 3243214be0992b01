// unfold: a view of sliding windows. Along a split dim it reads its halos, and writes back what has changed.

#include <bit>

#include "ops/common/halo.h"

namespace shardwright {
namespace {

Halos unfoldHalos(const LayoutPtr& layout, int64_t dim, const Call& call) {
  const int64_t size = call.integer("size"), step = call.integer("step");
  return {layout, {slidingWindow(dim, (layout->shape()[dim] - size) / step + 1, size, step, 0)}};
}

// Where several ranks have changed one element, leaves only the last of them marked. Halos can only be added
// up, so it finds that rank's number bit by bit.
Tensor lastWriters(const Halos& halos, Tensor changed) {
  const Layout& layout = *halos.input();
  uint64_t own = 0, ranks = 1;
  for (const int a : layout.axesAlong(halos.windows()[0].dim)) {
    const Axis& axis = layout.mesh().axes[a];
    own = own * axis.size + axis.coordinate;
    ranks *= axis.size;
  }
  for (uint64_t bit = std::bit_floor(ranks - 1); bit > 0; bit /= 2) {
    const bool isLater = (own & bit) != 0;
    const Tensor later = halos.grow(halos.shrink(changed.to(at::kInt).mul(isLater)));
    if (!isLater) changed = changed.logical_and(later.eq(0));
  }
  return changed;
}

// The piece, with the `changed` elements of the ranks' grown copies. They travel as bytes, and so stay exact.
Tensor withChanges(const Halos& halos, const Tensor& piece, const Tensor& grown, const Tensor& changed) {
  const Tensor marks = lastWriters(halos, changed).unsqueeze(-1).to(at::kByte);
  const int64_t width = piece.element_size();
  Shape shape = halos.input()->shape();
  shape.push_back(width + 1);
  const Halos ofBytes(halos.input()->remapped(shape, span(0, piece.dim())), halos.windows());
  const Tensor arrived = ofBytes.shrink(at::cat({bytesOfElements(grown) * marks, marks}, -1));
  const Tensor bytes =
      at::where(arrived.narrow(-1, width, 1).ne(0), arrived.narrow(-1, 0, width), bytesOfElements(piece));
  return flat(bytes).as_strided({bytes.numel()}, {1}).view(piece.scalar_type()).view(piece.sizes());
}

void unfold(ViewRule& v) {
  const Shape& shape = v.outputs[0].shape;
  const int64_t dim = v.call.dim("dimension", v.source->dims());
  if (!v.source->splits(dim) || product(shape) == 0) {
    const LayoutPtr from = v.source->wholeAlong(dim);
    v.moveTo(from);
    v.irregular = from->hasSplit();
    return v.set(0, from->remapped(shape, span(0, from->dims())), v.same());
  }
  const Halos halos = unfoldHalos(v.source, dim, v.call);
  const auto read = [halos](const Piece& piece) { return halos.grow(transfer(piece, halos.input())); };
  v.read = [read](const Piece& piece) {
    const Tensor grown = read(piece);
    return grown.is_alias_of(piece.data) ? grown.clone() : grown;
  };
  v.writeBack = [halos, read](const Tensor& copy, const Piece& piece) {
    const Tensor changed = differsInBits(copy, read(piece));
    const Tensor merged = withChanges(halos, transfer(piece, halos.input()), copy, changed);
    putBack(piece.data, transfer({merged, halos.input()}, piece.layout));
  };
  v.irregular = true;
  const LayoutPtr layout = halos.output(halos.input())->remapped(shape, span(0, v.source->dims()));
  v.set(0, layout, [same = v.same(), layout, dim](const Tensor& grown) {
    return grown.size(dim) > 0 ? same(grown) : grown.new_empty(layout->localShape());
  });
}

std::optional<Stack> unfoldBackward(const Call& call) {
  const Tensor incoming = call.tensor(0);
  const Shape shape = call.ints("input_sizes");
  const int64_t dims = std::ssize(shape), dim = call.dim("dim", dims), step = call.integer("step");
  if (dims == 0 || incoming.dim() != dims + 1 || incoming.numel() == 0 || step <= 0) return std::nullopt;
  const LayoutPtr own = layoutOf(incoming)->wholeAlong(dims), hint = gradientHint();
  LayoutPtr input = own->remapped(shape, span(0, dims));
  for (const int a : own->axesAlong(dim)) {
    const bool hinted =
        hint && hint->shape() == shape && &hint->mesh() == &own->mesh() && (*hint)[a].dim == dim;
    const auto anchor = [&](int64_t i) { return i / step; };
    input = input->with(
        a, hinted ? (*hint)[a] : Placement::along(dim, (*own)[a].split.pulledBack(shape[dim], anchor)));
  }
  const Halos halos = unfoldHalos(input, dim, call);
  const Tensor gradient = obtain(incoming, halos.output(own));
  const Tensor grown = gradient.numel() == 0
                           ? gradient.new_zeros(halos.grownShape())
                           : call.with(0, gradient).with("input_sizes", halos.grownShape()).result();
  return Stack{wrap(halos.shrink(grown), halos.input())};
}

SHARDWRIGHT_RULES(unfold) {
  view({"unfold"}, unfold).remembersLayout();
  kernel({"unfold_backward"}, unfoldBackward).declares([](Rule& r) {
    const int64_t count = std::ssize(r.call().ints("input_sizes"));
    const Dims dims = wholeAt(r.factors(count), {r.call().dim("dim", count)});
    r.in(0, dims).out(dims);
  });
}

}  // namespace
}  // namespace shardwright
