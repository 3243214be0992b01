#include "ops/common/halo.h"

#include "plugin/comm/in_flight.h"

namespace shardwright {
namespace {

// Each part costs a call, which a thin piece would not earn back.
constexpr int64_t kInteriorOverHalo = 8;

Range overlap(Range a, Range b) {
  const Range both{std::max(a.begin, b.begin), std::min(a.end, b.end)};
  return both.size() > 0 ? both : Range{a.begin, a.begin};
}

}  // namespace

Window slidingWindow(int64_t dim, int64_t outputs, int64_t extent, int64_t stride, int64_t padding) {
  return {dim, outputs,
          [=](Range o) { return Range{o.begin * stride - padding, (o.end - 1) * stride - padding + extent}; },
          [=](int64_t o) { return o * stride - padding + (extent - 1) / 2; }};
}

std::function<int64_t(int64_t)> proportional(int64_t inputs, int64_t outputs) {
  return [=](int64_t o) { return (2 * o + 1) * inputs / (2 * outputs); };
}

Halos::Halos(LayoutPtr input, std::vector<Window> windows)
    : input_(std::move(input)), windows_(std::move(windows)) {
  for (const Window& window : windows_)
    if (!input_->isContiguousAlong(window.dim)) input_ = input_->chunkedAlong(window.dim);
  output_ = input_;
  for (const Window& window : windows_)
    output_ = output_->resized(window.dim, window.outputs, [&](const Split& split) {
      return split.pulledBack(window.outputs, window.anchor);
    });
}

LayoutPtr Halos::output(const LayoutPtr& layout) const {
  Shape shape = layout->shape();
  Placements placements = layout->placements();
  for (const Window& window : windows_) {
    shape[window.dim] = window.outputs;
    for (const int a : input_->axesAlong(window.dim)) placements[a] = (*output_)[a];
  }
  return Layout::make(layout->mesh(), std::move(shape), std::move(placements));
}

Range Halos::readsAt(const Window& window, const Coordinates& at) const {
  const Range own = output_->indices(window.dim, at).hull();
  return own.size() > 0 ? window.reads(own) : Range{};
}

Needs Halos::needs(const Window& window) const {
  return [this, &window](const Coordinates& at) {
    return IndexSet(overlap(readsAt(window, at), {0, input_->shape()[window.dim]}));
  };
}

bool Halos::isAligned(const Window& window) const {
  return std::ranges::all_of(input_->mesh().around(input_->axesAlong(window.dim)),
                             [&](const Coordinates& at) {
                               return IndexSet(readsAt(window, at)) == input_->indices(window.dim, at);
                             });
}

Shape Halos::grownShape() const {
  Shape shape = input_->localShape();
  for (const Window& window : windows_) shape[window.dim] = reads(window).size();
  return shape;
}

Tensor Halos::grow(const Tensor& piece, const at::Scalar& fill) const {
  Tensor held = piece;
  for (const Window& window : windows_) {
    const int64_t dim = window.dim;
    if (isAligned(window)) continue;
    Deferral::catchUp();
    const Range wanted = reads(window), real = overlap(wanted, {0, input_->shape()[dim]});
    const Tensor grown =
        emptyInOrder(sizesWith(held.sizes(), dim, wanted.size()), piece.strides(), piece.options());
    const int64_t before = real.begin - wanted.begin;
    grown.slice(dim, 0, before).fill_(fill);
    grown.slice(dim, before + real.size()).fill_(fill);
    const Tensor inner = grown.narrow(dim, before, real.size());
    if (input_->splits(dim)) {
      fetch(held, *input_, dim, needs(window), inner);
    } else if (real.size() > 0) {
      inner.copy_(held.narrow(dim, real.begin, real.size()));
    }
    held = grown;
  }
  return held;
}

Tensor Halos::shrink(const Tensor& grown) const {
  Tensor held = grown;
  for (auto window = windows_.rbegin(); window != windows_.rend(); ++window) {
    const int64_t dim = window->dim;
    if (isAligned(*window)) continue;
    Deferral::catchUp();
    const Range all{0, input_->shape()[dim]}, wanted = reads(*window), real = overlap(wanted, all);
    held = input_->splits(dim) ? sendHome(held.narrow(dim, real.begin - wanted.begin, real.size()), *input_,
                                          dim, needs(*window))
                               : reframe(held, dim, wanted, all);
  }
  return held;
}

std::array<Range, 3> Halos::partsAt(const Window& window, const Coordinates& at) const {
  const Range all = output_->indices(window.dim, at).hull(), own = input_->indices(window.dim, at).hull();
  Range inner = all;
  while (inner.size() > 0 && window.reads({inner.begin, inner.begin + 1}).begin < own.begin) ++inner.begin;
  while (inner.size() > 0 && window.reads({inner.end - 1, inner.end}).end > own.end) --inner.end;
  return {Range{all.begin, inner.begin}, inner, Range{inner.end, all.end}};
}

bool Halos::hasLargeInterior() const {
  if (windows_.size() != 1 || isAligned(windows_[0])) return false;
  const Window& window = windows_[0];
  return std::ranges::all_of(input_->mesh().around(input_->axesAlong(window.dim)),
                             [&](const Coordinates& at) {
                               const auto [before, inner, after] = partsAt(window, at);
                               return inner.size() > kInteriorOverHalo * (before.size() + after.size());
                             });
}

Tensor Halos::interiorFirst(const Tensor& piece,
                            c10::function_ref<Tensor(const Tensor&, Range)> compute) const {
  const Window& window = windows_.at(0);
  const int64_t dim = window.dim;
  const auto realReads = [&](Range outputs) {
    return outputs.size() > 0 ? overlap(window.reads(outputs), {0, input_->shape()[dim]}) : Range{};
  };
  const auto edgesAt = [&](const Coordinates& at) {
    const auto [before, inner, after] = partsAt(window, at);
    return IndexSet(std::vector{realReads(before), realReads(after)});
  };
  const Coordinates here = input_->mesh().here();
  const IndexSet held = edgesAt(here);
  const Tensor edges =
      emptyInOrder(sizesWith(piece.sizes(), dim, held.size()), piece.strides(), piece.options());
  InFlight flight;
  flight.start([&] { fetch(piece, *input_, dim, edgesAt, edges); });

  const auto [before, inner, after] = partsAt(window, here);
  std::vector parts{compute(reframe(piece, dim, input_->indices(dim).hull(), window.reads(inner)), inner)};
  flight.wait();
  for (const Range outputs : {before, after}) {
    if (outputs.size() == 0) continue;
    const Range real = realReads(outputs);
    const Tensor strip = edges.narrow(dim, held.countBelow(real.begin), real.size());
    parts.insert(outputs == before ? parts.begin() : parts.end(),
                 compute(reframe(strip, dim, real, window.reads(outputs)), outputs));
  }
  return parts.size() == 1 ? parts[0] : at::cat(parts, dim);
}

Tensor reframe(const Tensor& tensor, int64_t dim, Range from, Range to) {
  const Range both = overlap(to, from);
  if (both.size() == to.size())
    return tensor.narrow(dim, to.size() > 0 ? to.begin - from.begin : 0, to.size());
  const Shape shape = sizesWith(tensor.sizes(), dim, to.size());
  Tensor result = emptyInOrder(shape, tensor.strides(), tensor.options()).zero_();
  if (both.size() > 0)
    result.narrow(dim, both.begin - to.begin, both.size())
        .copy_(tensor.narrow(dim, both.begin - from.begin, both.size()));
  return result;
}

Shape perDim(const Call& call, Arg arg, int64_t dims, const Shape& otherwise) {
  const Shape given = call.ints(arg);
  if (given.empty() && !otherwise.empty()) return otherwise;
  TORCH_CHECK(given.size() == 1 || std::ssize(given) == dims, "expected one or ", dims, " values, but got ",
              given);
  return given.size() == 1 ? Shape(dims, given[0]) : given;
}

}  // namespace shardwright
