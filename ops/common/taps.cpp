#include "ops/common/taps.h"
#include <ATen/ops/arange.h>

namespace shardwright {
namespace {

Halos halosOf(const LayoutPtr& layout, const std::vector<Taps>& all) {
  std::vector<Window> windows;
  int64_t dim = layout->dims() - std::ssize(all);
  for (const Taps& taps : all) {
    const auto reads = [indices = taps.indices](Range outputs) {
      const auto [low, high] = indices.slice(1, outputs.begin, outputs.end).aminmax();
      return Range{low.item<int64_t>(), high.item<int64_t>() + 1};
    };
    windows.push_back({dim++, taps.outputs(), reads, taps.anchor});
  }
  return {layout, std::move(windows)};
}

// The taps of this rank's outputs, counted from the start of its grown piece.
Taps ownTaps(const Taps& taps, const Halos& halos, const Window& window, const Tensor& like) {
  const Range own = halos.outputs(window);
  Taps result{streams::upload(taps.indices.slice(1, own.begin, own.end).sub(halos.reads(window).begin),
                              like.device())};
  if (taps.weights.defined())
    result.weights = streams::upload(
        taps.weights.slice(1, own.begin, own.end).to(c10::toRealValueType(like.scalar_type())),
        like.device());
  return result;
}

// A tap of weight zero only fills up a short window, and must not let an infinity through.
Tensor weighted(const Tensor& values, const Tensor& weights, int64_t dim) {
  const Tensor column = alongDim(weights, dim, values.dim());
  return values.mul(column).masked_fill_(column.eq(0), 0);
}

}  // namespace

Taps copyingTaps(int64_t outputs, const std::function<int64_t(int64_t)>& source) {
  const Tensor indices = at::empty({1, outputs}, at::kLong);
  for (int64_t o = 0; o < outputs; ++o) indices.mutable_data_ptr<int64_t>()[o] = source(o);
  return {indices};
}

Taps averagingTaps(int64_t outputs, const std::function<Average(int64_t)>& window) {
  int64_t count = 1;
  for (int64_t o = 0; o < outputs; ++o) count = std::max(count, window(o).range.size());
  Taps taps{at::empty({count, outputs}, at::kLong), at::empty({count, outputs}, at::kDouble)};
  auto indices = taps.indices.accessor<int64_t, 2>();
  auto weights = taps.weights.accessor<double, 2>();
  for (int64_t o = 0; o < outputs; ++o) {
    const auto [range, divisor] = window(o);
    for (int64_t k = 0; k < count; ++k) {
      indices[k][o] = std::min(range.begin + k, range.end - 1);
      weights[k][o] = k < range.size() ? 1.0 / static_cast<double>(divisor) : 0;
    }
  }
  return taps;
}

// Row r of the probe is a comb: 1 at every input that is r modulo the period. A window is no longer than the
// period, so it meets one tooth of each comb, and the output is that tooth's weight.
Taps measuredTaps(int64_t inputs, int64_t reach, const std::function<int64_t(int64_t)>& centre,
                  const std::function<Tensor(const Tensor&)>& apply, at::ScalarType dtype) {
  const int64_t period = std::min(2 * reach + 1, inputs);
  const Tensor combs = at::arange(inputs).remainder(period).eq(at::arange(period).unsqueeze(1)).to(dtype);
  const Tensor response = apply(combs).to(at::kDouble);
  const int64_t outputs = response.size(1);
  const Tensor starts = copyingTaps(outputs, [&](int64_t o) {
                          return std::clamp<int64_t>(centre(o) - reach, 0, inputs - period);
                        }).indices;
  const Tensor candidates = starts.add(at::arange(period).unsqueeze(1));
  const Tensor weights = response.gather(0, candidates.remainder(period)), used = weights.ne(0);

  // Keep only the stretch of each window that has weights.
  const Tensor first = candidates.masked_fill(used.logical_not(), inputs - 1).amin(0, true);
  const Tensor last = candidates.masked_fill(used.logical_not(), 0).amax(0, true).maximum(first);
  const Tensor wanted = first.add(at::arange(last.sub(first).max().item<int64_t>() + 1).unsqueeze(1));
  const Tensor indices = wanted.minimum(last);
  const Tensor kept = response.gather(0, indices.remainder(period)).mul_(wanted.le(last));
  return {indices, indices.size(0) == 1 && kept.eq(1).all().item<bool>() ? Tensor() : kept};
}

Tensor resample(const Tensor& input, const std::vector<Taps>& taps) {
  const Halos halos = halosOf(layoutOf(input), taps);
  Tensor piece = halos.grow(obtain(input, halos.input()));
  if (std::ranges::any_of(taps, &Taps::hasWeights)) piece = widened(piece);
  for (int64_t k = std::ssize(taps) - 1; k >= 0; --k) {
    const Window& window = halos.windows()[k];
    const Taps own = ownTaps(taps[k], halos, window, piece);
    const Shape shape = sizesWith(piece.sizes(), window.dim, own.outputs());
    Tensor sum;
    for (int64_t t = 0; t < own.indices.size(0); ++t) {
      // gather is vectorised along the last dim, where index_select copies one element at a time.
      Tensor term =
          window.dim + 1 == piece.dim()
              ? piece.gather(window.dim, alongDim(own.indices[t], window.dim, piece.dim()).expand(shape))
              : piece.index_select(window.dim, own.indices[t]);
      if (own.weights.defined()) term = weighted(term, own.weights[t], window.dim);
      sum = sum.defined() ? sum.add_(term) : term;
    }
    piece = sum;
  }
  return wrap(piece.to(input.dtype()), halos.output(halos.input()), imageOrder(input));
}

Tensor resampleBackward(const Tensor& gradient, const LayoutPtr& input, const std::vector<Taps>& taps) {
  const Halos halos = halosOf(input, taps);
  Tensor piece = widened(obtain(gradient, halos.output(halos.input())));
  for (size_t k = 0; k < taps.size(); ++k) {
    const Window& window = halos.windows()[k];
    const Taps own = ownTaps(taps[k], halos, window, piece);
    const Tensor sum = piece.new_zeros(sizesWith(piece.sizes(), window.dim, halos.reads(window).size()));
    for (int64_t t = 0; t < own.indices.size(0) && piece.numel() > 0; ++t)
      sum.scatter_add_(window.dim, alongDim(own.indices[t], window.dim, piece.dim()).expand_as(piece),
                       own.weights.defined() ? weighted(piece, own.weights[t], window.dim) : piece);
    piece = sum;
  }
  return wrap(halos.shrink(piece).to(gradient.dtype()), halos.input(), imageOrder(gradient));
}

}  // namespace shardwright
