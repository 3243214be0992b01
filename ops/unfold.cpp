// unfold: a view of sliding windows. Along a split dim it reads its halos, and writes back what has changed.

#include "ops/common/halo.h"

namespace shardwright {
namespace {

Halos unfoldHalos(const LayoutPtr& layout, int64_t dim, const Call& call) {
  const int64_t size = call.integer("size"), step = call.integer("step");
  return {layout, {slidingWindow(dim, (layout->shape()[dim] - size) / step + 1, size, step, 0)}};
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
  // Neighbours hold copies of the same elements, so only those that were changed go back.
  v.writeBack = [halos, read](const Tensor& copy, const Piece& piece) {
    const auto home = [&](const Tensor& grown) {
      return transfer({halos.shrink(grown), halos.input()}, piece.layout);
    };
    const Tensor changed = differsInBits(copy, read(piece));
    const Tensor writers = home(changed.to(at::kLong)),
                 sum = home(copy.masked_fill(changed.logical_not(), 0));
    const Tensor count = writers.clamp_min(1);
    const bool exact = c10::isIntegralType(sum.scalar_type(), true);
    const Tensor value = exact ? sum.div(count, "trunc") : sum.div(count);
    putBack(piece.data, at::where(writers.gt(0), value.to(sum.dtype()), piece.data));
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
