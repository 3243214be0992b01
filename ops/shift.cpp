// Operators that move elements along a dim: only those that change owner travel.

#include "ops/common/support.h"

namespace shardwright {
namespace {

// Keeps the layout. What a rank needs arrives in ascending order, which is its new piece rolled.
Tensor rollPiece(const Tensor& piece, const LayoutPtr& layout, int64_t dim, int64_t by) {
  const int64_t size = layout->shape()[dim], shift = floorMod(by, size);
  if (shift == 0) return piece;
  if (!layout->splits(dim)) return piece.roll(shift, dim);
  const auto needs = [&](const Coordinates& at) {
    const IndexSet held = layout->indices(dim, at);
    std::vector<Range> sources;
    for (const Range& range : held.ranges())
      for (const int64_t back : {shift, shift - size})
        sources.push_back({std::max<int64_t>(range.begin - back, 0), std::min(range.end - back, size)});
    return IndexSet(std::move(sources));
  };
  const Tensor fetched = emptyInOrder(piece.sizes(), piece.strides(), piece.options());
  fetch(piece, *layout, dim, needs, fetched);
  const int64_t wrapped = layout->indices(dim).countBelow(shift);
  return wrapped == 0 || wrapped == piece.size(dim) ? fetched : fetched.roll(wrapped, dim);
}

std::optional<Stack> roll(const Call& call) {
  const Tensor self = call.tensor(0);
  const Shape shifts = call.ints("shifts"), dims = call.ints("dims");
  if (self.numel() == 0 || self.dim() == 0) return Stack{self.clone()};
  if (dims.empty() && shifts.size() == 1)
    return Stack{self.reshape(-1).roll(shifts, 0).reshape(self.sizes())};
  TORCH_CHECK(!shifts.empty(), "`shifts` required");
  TORCH_CHECK(shifts.size() == dims.size(), "shifts and dimensions must align. shifts: ", shifts.size(),
              ", dims:", dims.size());
  Shape totals(self.dim());
  for (size_t k = 0; k < dims.size(); ++k) {
    const int64_t dim = c10::maybe_wrap_dim(dims[k], self.dim());
    totals[dim] += shifts[k] % self.size(dim);
  }
  const LayoutPtr layout = layoutOf(self);
  Tensor piece = pieceOf(self);
  for (int64_t d = 0; d < self.dim(); ++d) piece = rollPiece(piece, layout, d, totals[d]);
  return Stack{wrap(piece.is_same(pieceOf(self)) ? piece.clone() : piece, layout, imageOrder(self))};
}

// The owners are flipped with the elements, so nothing moves.
std::optional<Stack> flip(const Call& call) {
  const Tensor self = call.tensor(0), piece = pieceOf(self).flip(call.ints("dims"));
  LayoutPtr layout = layoutOf(self);
  for (const int64_t named : call.ints("dims")) {
    const int64_t dim = c10::maybe_wrap_dim(named, self.dim());
    if (self.dim() > 0) layout = layout->resized(dim, self.size(dim), &Split::flipped);
  }
  return Stack{wrap(piece, layout, self.strides())};
}

// New indices belong to the owners of the first and the last one.
std::optional<Stack> padWithConstant(const Call& call) {
  Tensor self = call.tensor(0);
  Shape amounts = call.ints("pad");
  if (amounts.size() % 2 != 0 || std::ssize(amounts) > 2 * self.dim()) return std::nullopt;
  const at::Scalar value = call["value"].toScalar();
  if (value.toComplexDouble() != 0.0) self = laidOut(self, layoutOf(self)->settled());
  const auto dimOfPair = [&](size_t k) { return self.dim() - 1 - static_cast<int64_t>(k / 2); };
  for (size_t k = 0; k < amounts.size(); ++k) {
    if (amounts[k] >= 0) continue;
    self = self.narrow(dimOfPair(k), k % 2 == 0 ? -amounts[k] : 0, self.size(dimOfPair(k)) + amounts[k]);
    amounts[k] = 0;
  }
  if (std::ranges::all_of(amounts, std::logical_not())) return Stack{self.clone()};
  LayoutPtr layout = layoutOf(self);
  for (size_t k = 0; k < amounts.size(); k += 2) {
    const int64_t dim = dimOfPair(k), before = amounts[k], after = amounts[k + 1];
    layout = layout->resized(dim, self.size(dim) + before + after,
                             [&](const Split& split) { return split.padded(before, after); });
    const IndexSet held = layout->indices(dim);
    amounts[k] = held.countBelow(before);
    amounts[k + 1] = held.size() - held.countBelow(before + self.size(dim));
  }
  const at::IntArrayRef order = imageOrder(self);
  Tensor piece = emptyInOrder(layout->localShape(), order, self.options()).fill_(value), inner = piece;
  for (size_t k = 0; k < amounts.size(); k += 2)
    inner = inner.narrow(dimOfPair(k), amounts[k], pieceOf(self).size(dimOfPair(k)));
  inner.copy_(pieceOf(self));
  return Stack{wrap(piece, layout, order)};
}

// The last two dims may be split, since a rank knows which rows and columns it has.
void triangle(Rule& r) {
  const Dims dims = factorsOf(r, 0);
  if (!r.out(dims).linear(0).require(dims.size() >= 2)) return;
  const Dim row = dims[dims.size() - 2], column = dims.back();
  r.setKind(row, Kind::Masked);
  r.setKind(column, Kind::Masked);
  r.onPieces = [=](const Local& local) {
    const Tensor self = local.tensor(0);
    const Tensor offsets =
        local.indices(column, self.device()).sub(local.indices(row, self.device()).unsqueeze(1));
    const int64_t diagonal = local.integer("diagonal");
    const Tensor outside =
        baseName(local.op).starts_with("triu") ? offsets.lt(diagonal) : offsets.gt(diagonal);
    return Stack{isInPlace(local) ? self.masked_fill_(outside, 0) : self.masked_fill(outside, 0)};
  };
}

SHARDWRIGHT_RULES(shift) {
  kernel({"roll"}, roll).declares(elementwise);
  // A flipped dim has other owners in the result, so the two share no factor.
  kernel({"flip"}, flip).declares([](Rule& r) { keepOtherDims(r, dimsNamed(r.call(), "dims", r.dims(0))); });
  kernel({"constant_pad_nd"}, padWithConstant).declares([](Rule& r) {
    const Shape amounts = r.call().ints("pad");
    Shape padded;
    for (int64_t k = 0; k < std::ssize(amounts); ++k)
      if (amounts[k] != 0) padded.push_back(r.dims(0) - 1 - k / 2);
    keepOtherDims(r, padded);
  });
  composite({"rot90"});
  rule({"triu", "tril"}, triangle);
}

}  // namespace
}  // namespace shardwright
