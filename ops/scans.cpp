// Operators whose result has the dim that they work along: softmax, running totals, top-k and sorting.
#include <ATen/ops/addcmul.h>
#include "ops/common/statistics.h"
#include "plugin/comm/sums.h"

namespace shardwright {
namespace {

struct Line {
  int64_t position = 0;
  Dim dim;
};

Line alongOneDim(Rule& r) {
  const int64_t count = r.dims(0), position = r.call().dim("dim", count);
  const Dims dims = r.factors(count);
  for (const Operand& operand : r.operands()) r.in(operand.arg, dims);
  r.out(dims);
  if (count == 0) return {};
  r.setKind(dims[position], Kind::Exchange);
  const Tensor self = r.call().tensor(0);
  r.require(self.size(position) > 0 && (self.numel() > 0 || self.is_floating_point()));
  return {position, dims[position]};
}

void wholeAlongDim(Rule& r) { keepOtherDims(r, {r.call().dim("dim", r.dims(0))}); }

// Two numbers per row: each rank's maximum, and its sum relative to that.
Stack softmaxOnPieces(const Local& local, const Line& line) {
  const std::string name = baseName(local.op);
  const Tensor self = local.tensor(0);
  const Tensor data = widened(local.given("dtype") ? self.to(local.resultType) : self);
  constexpr double kLowest = -std::numeric_limits<double>::infinity();
  const Tensor ownPeak =
      data.size(line.position) > 0 ? data.amax(line.position, true) : data.sum(line.position, true);
  const Tensor ownSum = data.sub(ownPeak.nan_to_num(0, 0, 0)).exp_().sum(line.position, true);
  const Tensor shares = shareAcross(local, {line.dim}, at::stack({ownPeak, ownSum})).values;
  const Tensor peak = shares.select(1, 0).amax(0);
  const Tensor total = shares.select(1, 0).sub(peak).exp_().mul_(shares.select(1, 1)).sum(0);
  Tensor result = data.sub(peak);
  name == "_log_softmax" ? result.sub_(total.log()) : result.exp_().div_(total);
  if (name == "_safe_softmax") result.masked_fill_(peak.eq(kLowest), 0);
  return {result.to(local.resultType)};
}

Stack softmaxBackwardOnPieces(const Local& local, const Line& line) {
  const Tensor gradient = widened(local.tensor(0)), output = widened(local.tensor(1));
  const bool logarithmic = baseName(local.op).starts_with("_log");
  const Tensor terms = logarithmic ? gradient : gradient.mul(output);
  const Tensor total = sumAcross(local, {line.dim}, terms.sum(line.position, true));
  // Logits are large, so the one temporary becomes the result.
  Tensor result = logarithmic ? output.exp() : terms;
  return {at::addcmul_out(result, terms, logarithmic ? result : output, total, -1).to(local.resultType)};
}

// Each rank scans its own range, and then takes in the totals of the ranges before it.
Stack scanOnPieces(const Local& local, const Line& line) {
  const std::string name = baseName(local.op);
  const Tensor result = local.result();
  const int64_t length = result.size(line.position);
  const Tensor own = length > 0 ? result.narrow(line.position, length - 1, 1)
                                : result.sum(line.position, true, result.scalar_type());
  const Shares shares = shareAcross(local, {line.dim}, own);
  const int64_t start = local.indices(line.dim, local.mesh.here()).hull().begin;
  IndexSet earlier;
  for (int64_t k = 0; k < std::ssize(shares.ranks); ++k)
    if (local.indices(line.dim, shares.ranks[k]).hull().begin < start) earlier.append({k, k + 1});
  if (earlier.empty()) return {result};
  const Tensor totals = shares.values.index_select(0, indexTensor(earlier, result.device()));
  if (name.starts_with("cumsum")) return {addTerm(result, totals.sum(0, false, result.scalar_type()))};
  if (name.starts_with("cumprod")) return {result.mul_(totals.prod(0, false, result.scalar_type()))};
  return {result.logaddexp(totals.logsumexp(0))};
}

std::function<void(Rule&)> withStatistics(Stack (*hook)(const Local&, const Line&)) {
  return [=](Rule& r) {
    r.onPieces = [=, line = alongOneDim(r)](const Local& local) { return hook(local, line); };
  };
}

void scan(Rule& r) {
  const Tensor self = r.call().tensor(0);
  const int64_t dim = r.call().dim("dim", self.dim());
  const bool inRanges = !splitsDim(self, dim) || layoutOf(self)->isContiguousAlong(dim);
  inRanges ? withStatistics(scanOnPieces)(r) : wholeAlongDim(r);
}

// The k best of all are among each rank's k best.
Stack topOnPieces(const Local& local, const Line& line) {
  const Tensor self = local.tensor(0);
  const int64_t dim = line.position, k = local.integer("k"), own = std::min(k, self.size(dim));
  const bool largest = local.flag("largest");
  const auto [ownValues, ownIndices] = self.topk(own, dim, largest, false);
  const auto candidates = [&](const Tensor& mine) {
    const Tensor padded = mine.new_zeros(local.resultShape);
    padded.narrow(dim, 0, own).copy_(mine);
    const Shares shares = shareAcross(local, {line.dim}, padded);
    std::vector<Tensor> parts;
    parts.reserve(shares.counts.size());
    for (int64_t r = 0; r < std::ssize(shares.counts); ++r)
      parts.push_back(shares.values[r].narrow(dim, 0, std::min(k, shares.counts[r])));
    return at::cat(parts, dim);
  };
  const auto [values, chosen] = candidates(ownValues).topk(k, dim, largest, true);
  return {values, candidates(local.indices(line.dim, self.device()).take(ownIndices)).gather(dim, chosen)};
}

void top(Rule& r) {
  const Tensor self = r.call().tensor(0);
  const int64_t dim = r.call().dim("dim", self.dim());
  // Unsorted results come in an order that only the operator itself can reproduce.
  if (!splitsDim(self, dim) || self.numel() == 0 || 2 * r.call().integer("k") > self.size(dim) ||
      !r.call().flag("sorted"))
    return wholeAlongDim(r);
  const Dims dims = factorsOf(r, 0);
  r.setKind(dims[dim], Kind::Exchange);
  r.out(wholeAt(dims, {dim})).needsTrueSizes = true;
  r.onPieces = [line = Line{dim, dims[dim]}](const Local& local) { return topOnPieces(local, line); };
}

SHARDWRIGHT_RULES(scans) {
  rule({"_softmax", "_log_softmax", "_safe_softmax"}, withStatistics(softmaxOnPieces));
  rule({"_softmax_backward_data", "_log_softmax_backward_data"}, withStatistics(softmaxBackwardOnPieces));
  rule({"cumsum"}, scan).then([](Rule& r) {
    if (!r.call().given("dtype")) r.linear(0);
  });
  rule({"cumprod", "logcumsumexp", "_logcumsumexp"}, scan);
  rule({"topk"}, top);
  rule({"sort", "cummax", "cummin", "glu", "glu_backward"}, wholeAlongDim);
}

}  // namespace
}  // namespace shardwright
