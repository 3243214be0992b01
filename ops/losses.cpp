// Losses. A mean divides by the global count, whatever share a rank has.
#include <ATen/core/Reduction.h>
#include <ATen/ops/stack.h>

#include "ops/statistics.h"

namespace shardwright {
namespace {

// `dims` are those that the reduction spans. The gradient's operator has them in its result too.
void reduceLoss(Rule& r, const Dims& dims, const Dims& gradientDims) {
  const int64_t reduction = r.call().integer("reduction");
  const bool backward = r.call().given("grad_output");
  r.out(backward ? gradientDims : reduction == at::Reduction::None ? dims : Dims());
  if (reduction == at::Reduction::None) return;
  for (const Dim& dim : dims) r.setKind(dim, reduction == at::Reduction::Mean ? Kind::Masked : Kind::Sum);
  r.onPieces = [dims](const Local& local) {
    // The local mean is weighted, not a local sum divided: that could overflow in half precision.
    int64_t own = 1;
    for (const Dim& dim : dims) own *= local.indices(dim, local.mesh.here()).size();
    Stack results = local.run();
    results[0].toTensor().mul_(static_cast<double>(own) / static_cast<double>(globalCount(local, dims)));
    return results;
  };
}

void elementwiseLoss(Rule& r) {
  const Dims dims = broadcastAll(r);
  reduceLoss(r, dims, dims);
}

void marginLoss(Rule& r) {
  const Dims batch = r.factors(r.dims("self") == 2 ? 1 : 0);
  r.in("self", batch).in("target", batch).in("is_target", batch);
  if (r.call().integer("reduction") == at::Reduction::None) r.in("grad_output", batch);
  reduceLoss(r, batch, batch);
  if (r.call().op.schema().returns().size() == 2) r.out(batch);
}

struct Targets {
  Lookup classes;
  /// Whether the target is neither ignored nor a class.
  Tensor invalid;
};

Targets findTargets(const Local& local, Dim classes) {
  const Tensor target = local.tensor("target").to(at::kLong),
               counts = target.ne(local.integer("ignore_index"));
  Lookup lookup = lookUp(target, local.indices(classes, local.mesh.here()));
  lookup.found.logical_and_(counts);
  return {lookup, target.lt(0).logical_or_(target.ge(globalCount(local, {classes}))).logical_and_(counts)};
}

Stack likelihoodOnPieces(const Local& local, const Dims& dims) {
  const Tensor self = local.tensor("self");
  const auto [lookup, invalid] = findTargets(local, dims[1]);
  Tensor weights = widened(lookup.found.to(self.dtype())), losses = weights;
  if (self.numel() > 0) {
    if (local.given("weight")) weights.mul_(local.tensor("weight").take(lookup.positions));
    losses = self.gather(1, lookup.positions.unsqueeze(1)).squeeze(1).mul(weights).neg_();
    losses.masked_fill_(lookup.found.logical_not(), 0);
  }
  const std::string message =
      "a target is out of bounds for " + std::to_string(globalCount(local, {dims[1]})) + " classes";
  const int64_t reduction = local.integer("reduction");
  if (reduction == at::Reduction::None) {
    checkIndices(invalid.any().logical_not(), message);
    return {losses.to(self.dtype()), self.new_zeros({})};
  }
  // A bad target travels with the totals, so that every rank raises.
  const Tensor totals =
      sumAcross(local, dims, at::stack({losses.sum(), weights.sum(), invalid.sum(losses.scalar_type())}));
  checkIndices(totals[2].eq(0), message);
  const Tensor loss = reduction == at::Reduction::Mean ? totals[0].div(totals[1]) : totals[0];
  return {loss.to(self.dtype(), false, true), totals[1].to(self.dtype(), false, true)};
}

void likelihood(Rule& r) {
  const bool backward = r.call().given("grad_output"),
             reduces = r.call().integer("reduction") != at::Reduction::None;
  if (r.dims("self") < 2) return static_cast<void>(r.out({}));
  const Dims dims = factorsOf(r, "self", reduces && !backward ? Kind::Exchange : Kind::Free);
  const Dims samples = pick(dims, otherDims({1}, std::ssize(dims)));
  if (backward || !reduces) r.setKind(dims[1], Kind::Masked);
  r.in("target", samples).in("weight", {dims[1]});
  if (!reduces) r.in("grad_output", samples);
  r.out(backward ? dims : reduces ? Dims() : samples).out({}, true);
  r.onPieces = [=](const Local& local) {
    if (!backward) return likelihoodOnPieces(local, dims);
    const Lookup lookup = findTargets(local, dims[1]).classes;
    return local.with("target", lookup.positions.masked_fill(lookup.found.logical_not(), -1))
        .with("ignore_index", -1)
        .run();
  };
}

SHARDWRIGHT_RULES(losses) {
  for (const std::string name :
       {"mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy"})
    rule({name, name + "_backward"}, elementwiseLoss);
  rule({"binary_cross_entropy_with_logits"}, elementwiseLoss);
  rule({"multi_margin_loss", "multi_margin_loss_backward", "multilabel_margin_loss_forward",
        "multilabel_margin_loss_backward"},
       marginLoss);
  rule({"nll_loss_forward", "nll_loss_backward", "nll_loss2d_forward", "nll_loss2d_backward"}, likelihood);
}

}  // namespace
}  // namespace shardwright
