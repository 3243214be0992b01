#include "ops/common/statistics.h"
#include <ATen/ops/batch_norm_update_stats.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/var_mean.h>

namespace shardwright {

Shares shareAcross(const Local& local, const Dims& dims, const Tensor& mine) {
  const std::vector<const Axis*> axes = local.axes(dims);
  std::vector<int> numbers;
  numbers.reserve(axes.size());
  for (const Axis* axis : axes) numbers.push_back(static_cast<int>(axis - local.mesh.axes.data()));
  const std::vector<Coordinates> ranks = local.mesh.around(numbers);

  Tensor all = mine;
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) all = stackAcross(all, **axis);
  Shape shape = mine.sizes().vec();
  shape.insert(shape.begin(), std::ssize(ranks));
  Shares shares{all.reshape(shape)};
  IndexSet kept;
  for (int64_t r = 0; r < std::ssize(ranks); ++r) {
    int64_t count = 1;
    for (const Dim& dim : dims)
      if (dim.factor >= 0) count *= local.indices(dim, ranks[r]).size();
    if (count == 0) continue;
    kept.append({r, r + 1});
    shares.ranks.push_back(ranks[r]);
    shares.counts.push_back(count);
  }
  if (kept.size() < std::ssize(ranks))
    shares.values = shares.values.index_select(0, indexTensor(kept, mine.device()));
  return shares;
}

Tensor sumAcross(const Local& local, const Dims& dims, Tensor mine) {
  for (const Axis* axis : local.axes(dims)) mine = sumAcross(mine, *axis, {}, Memory::Spare);
  return mine;
}

int64_t globalCount(const Local& local, const Dims& dims) {
  int64_t count = 1;
  for (const Dim& dim : dims)
    if (dim.factor >= 0) count *= local.rule.allFactors()[dim.factor].size;
  return count;
}

Shape keptShape(const Tensor& tensor, const Shape& positions) {
  Shape kept = tensor.sizes().vec();
  for (const int64_t d : positions) kept[d] = 1;
  return kept;
}

Tensor forNormKernels(const Tensor& tensor) { return tensor.is_cpu() ? widened(tensor) : tensor; }

Tensor asChannels(const Tensor& tensor, const Shape& positions) {
  const bool suits = tensor.is_floating_point() && (tensor.element_size() >= 4 || !tensor.is_cpu());
  if (!suits || tensor.is_meta() || tensor.numel() == 0 || positions.empty()) return {};
  if (tensor.dim() > 1 && positions == otherDims({1}, tensor.dim())) return tensor;
  if (positions != span(positions[0], tensor.dim()) || !tensor.is_contiguous()) return {};
  return tensor.view({1, product(tensor.sizes().vec(), 0, positions[0]), -1});
}

Tensor sumOver(const Tensor& tensor, const Shape& positions) {
  return positions.empty() ? tensor : tensor.sum(positions, true);
}

Moments momentsAcross(const Local& local, const Dims& dims, const Tensor& piece, const Shape& positions) {
  const Tensor data = forNormKernels(piece);
  Tensor ownMean, ownVariance;
  if (const Tensor channels = asChannels(data, positions); channels.defined()) {
    const auto [mean, variance] = at::batch_norm_update_stats(channels, {}, {}, 0);
    ownMean = widened(mean).view(keptShape(data, positions));
    ownVariance = widened(variance).view_as(ownMean);
  } else {
    const Tensor wide = widened(data);
    int64_t count = 1;
    for (const int64_t d : positions) count *= std::max<int64_t>(data.size(d), 1);
    ownMean = sumOver(wide, positions).div(count);
    ownVariance = sumOver(wide.sub(ownMean).square_(), positions).div_(count);
  }
  const Shares shares = shareAcross(local, dims, at::stack({ownMean, ownVariance}));
  const auto& counts = shares.counts;
  if (!counts.empty() && std::ranges::count(counts, counts[0]) == std::ssize(counts) && ownMean.numel() > 0) {
    const auto [spreads, averages] = at::var_mean(shares.values, at::IntArrayRef{0}, false);
    return {averages[0], averages[1].add(spreads[0])};
  }
  const Tensor onHost = at::tensor(counts).to(ownMean.scalar_type()).div_(c10::sum_integers(counts));
  const Tensor weights = alongDim(streams::upload(onHost, data.device()), 0, data.dim() + 1);
  const Tensor means = shares.values.select(1, 0), mean = means.mul(weights).sum(0);
  return {mean, means.sub(mean).square_().add_(shares.values.select(1, 1)).mul_(weights).sum(0)};
}

}  // namespace shardwright
