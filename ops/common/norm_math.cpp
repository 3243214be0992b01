#include "ops/common/norm_math.h"
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/native_batch_norm_backward.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/stack.h>

#include <ATen/OpMathType.h>

namespace shardwright {
namespace {

// One entry for each channel of asChannels.
Tensor perShare(const Tensor& values, const Tensor& piece, const Shape& shared) {
  return values.to(at::toOpMathType(piece.scalar_type()))
      .expand(keptShape(piece, shared))
      .contiguous()
      .view(-1);
}

// (piece - mean) * scale + shift, in one pass where the three are constant over `shared`.
Tensor affine(const Tensor& piece, const Shape& shared, const Tensor& mean, const Tensor& scale,
              const Tensor& shift) {
  const Tensor channels = asChannels(piece, shared);
  if (!channels.defined()) return piece.sub(mean).mul_(scale).add_(shift);
  const Tensor centre = perShare(mean, piece, shared);
  return std::get<0>(at::native_batch_norm(channels, perShare(scale, piece, shared),
                                           perShare(shift, piece, shared), centre, at::ones_like(centre),
                                           false, 0, 0))
      .view_as(piece);
}

// The sums over `shared` of the gradient times the piece's deviation from the mean, and of the gradient.
std::pair<Tensor, Tensor> correlate(const Tensor& gradient, const Tensor& piece, const Shape& shared,
                                    const Tensor& mean) {
  const Tensor channels = asChannels(piece, shared), incoming = asChannels(gradient, shared);
  if (!channels.defined() || !incoming.defined())
    return {sumOver(piece.sub(mean).mul_(gradient), shared), sumOver(widened(gradient), shared)};
  const Tensor centre = perShare(mean, piece, shared), ones = at::ones_like(centre);
  // CUDA's kernel wants the saved statistics even though it reads the running ones.
  const auto [unused, products, sums] = at::native_batch_norm_backward(
      incoming, channels, ones, centre, ones, centre, ones, false, 0, {false, true, true});
  return {products.view(keptShape(piece, shared)), sums.view(keptShape(piece, shared))};
}

}  // namespace

Shape Span::positions() const {
  Shape all = weighted;
  all.insert(all.end(), shared.begin(), shared.end());
  return all;
}

double Span::count(const Local& local, const Tensor& piece) const {
  int64_t total = globalCount(local, pick(dims, positions()));
  for (const int64_t d : positions()) total *= dims[d].factor < 0 ? piece.size(d) : 1;
  return static_cast<double>(total);
}

Normalised normalise(const Local& local, const Span& span, const Tensor& piece, const Tensor& weight,
                     const Tensor& bias) {
  const Shape positions = span.positions();
  const Moments moments = momentsAcross(local, pick(span.dims, positions), piece, positions);
  const Tensor inverse = moments.variance.add(local.real("eps")).rsqrt_();
  // A weight that is as large as a row is not worth folding into the scale.
  const bool folds = !span.shared.empty();
  const Tensor scale = folds && weight.defined() ? inverse.mul(weight) : inverse;
  const Tensor output =
      affine(piece, span.shared, moments.mean, scale, bias.defined() && folds ? bias : scale.new_zeros({}));
  if (!folds && weight.defined()) output.mul_(weight);
  if (!folds && bias.defined()) output.add_(bias);
  return {output.to(piece.dtype()), moments.mean, moments.variance, inverse};
}

std::array<Tensor, 3> normaliseBackward(const Local& local, const Span& span, const Tensor& gradient,
                                        const Tensor& piece, const Tensor& weight, const Tensor& mean,
                                        const Tensor& inverse) {
  const Tensor incoming = forNormKernels(gradient), data = forNormKernels(piece), scale = widened(inverse),
               centre = widened(mean);
  const auto [products, plain] = correlate(incoming, data, span.shared, centre);
  const Tensor sums = sumAcross(local, pick(span.dims, span.shared), at::stack({products.mul(scale), plain}));
  if (!local.wants(0)) return {Tensor(), sums[0], sums[1]};
  Shape weighted = span.weighted;
  for (int64_t& d : weighted) ++d;
  // It is a new tensor either way, which the sum may overwrite.
  const Tensor totals = sumOver(sums.mul(weight.defined() ? weight : sums.new_ones({})), weighted);
  const Tensor means =
      sumAcross(local, pick(span.dims, span.weighted), totals).mul_(scale.div(-span.count(local, piece)));
  const Tensor result = affine(data, span.shared, centre, scale.mul(means[0]), means[1]);
  result.addcmul_(incoming, weight.defined() ? scale.mul(weight) : scale);
  return {result.to(piece.dtype()), sums[0], sums[1]};
}

}  // namespace shardwright
