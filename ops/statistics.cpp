#include "ops/statistics.h"
#include <ATen/ops/batch_norm_update_stats.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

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
  for (const Axis* axis : local.axes(dims)) mine = sumAcross(mine, *axis);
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

Tensor asChannels(const Tensor& tensor, const Shape& positions) {
  const bool suits = tensor.scalar_type() == at::kFloat || tensor.scalar_type() == at::kDouble;
  if (!suits || tensor.numel() == 0 || positions.empty()) return {};
  if (tensor.dim() > 1 && positions == otherDims({1}, tensor.dim())) return tensor;
  if (positions != span(positions[0], tensor.dim()) || !tensor.is_contiguous()) return {};
  return tensor.view({1, product(tensor.sizes().vec(), 0, positions[0]), -1});
}

Tensor sumOver(const Tensor& tensor, const Shape& positions) {
  return positions.empty() ? tensor : tensor.sum(positions, true);
}

Moments momentsAcross(const Local& local, const Dims& dims, const Tensor& piece, const Shape& positions) {
  const Tensor data = widened(piece);
  // Whole dims among the positions add the same number of elements on every rank.
  int64_t here = 1, whole = 1;
  for (size_t k = 0; k < positions.size(); ++k) {
    here *= data.size(positions[k]);
    if (dims[k].factor < 0) whole *= data.size(positions[k]);
  }
  Tensor ownMean, ownSquares;
  if (const Tensor channels = asChannels(data, positions); channels.defined()) {
    const Shape kept = keptShape(data, positions);
    const auto [mean, variance] = at::batch_norm_update_stats(channels, {}, {}, 0);
    ownMean = mean.view(kept);
    ownSquares = variance.mul(here).view(kept);
  } else {
    ownMean = sumOver(data, positions).div(std::max<int64_t>(here, 1));
    ownSquares = sumOver(data.sub(ownMean).square_(), positions);
  }
  const Shares shares = shareAcross(local, dims, at::stack({ownMean, ownSquares}));

  const Tensor counts = alongDim(at::tensor(shares.counts).mul_(whole).to(data.options()), 0, data.dim() + 1);
  const Tensor means = shares.values.select(1, 0), squares = shares.values.select(1, 1);
  const Tensor mean = means.mul(counts.div(counts.sum())).sum(0);
  return {mean, squares.addcmul(means.sub(mean).square_(), counts).sum(0)};
}

}  // namespace shardwright
