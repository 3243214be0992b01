// Losses. A mean divides by the global count, whatever share a rank has.
#include <ATen/core/Reduction.h>

#include "ops/common/statistics.h"

namespace shardwright {
namespace {

// `dims` are those that the reduction spans. The gradient's operator has them in its result too.
void reduceLoss(Rule& r, const Dims& dims) {
  const int64_t reduction = r.call().integer("reduction");
  r.out(r.call().given("grad_output") || reduction == at::Reduction::None ? dims : Dims());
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

void elementwiseLoss(Rule& r) { reduceLoss(r, broadcastAll(r)); }

void marginLoss(Rule& r) {
  const Dims batch = r.factors(r.dims("self") == 2 ? 1 : 0);
  r.in("self", batch).in("target", batch).in("is_target", batch);
  if (r.call().integer("reduction") == at::Reduction::None) r.in("grad_output", batch);
  reduceLoss(r, batch);
  if (r.call().op.schema().returns().size() == 2) r.out(batch);
}

// The call with targets that count among this rank's classes, and that ignores all others.
Call onOwnClasses(const Local& local, Dim classes) {
  const Tensor target = local.tensor("target");
  const Lookup lookup = lookUp(target, local.indices(classes, local.mesh.here()));
  const Tensor counts = lookup.found.logical_and_(target.ne(local.integer("ignore_index")));
  return local.with("target", at::where(counts, lookup.positions, -1)).with("ignore_index", -1);
}

// The sum of the losses, and that of their weights.
std::vector<Tensor> totalsOf(const Call& call) {
  const Tensor self = call.tensor("self"), target = call.tensor("target");
  if (self.numel() == 0) return std::vector(2, widened(self.new_zeros({})));
  if (!at::isReducedFloatingType(self.scalar_type())) {
    const Stack totals = call.with("reduction", at::Reduction::Sum).run();
    return {totals[0].toTensor(), totals[1].toTensor()};
  }
  // The kernel's own totals could overflow in half precision.
  Tensor weights = target.ne(call.integer("ignore_index"));
  if (call.given("weight"))
    weights = call.tensor("weight").take(target.mul(weights).to(at::kLong)).mul_(weights);
  return {call.with("reduction", at::Reduction::None).result().sum(at::kFloat), weights.sum(at::kFloat)};
}

Stack likelihoodOnPieces(const Local& local, const Dims& dims) {
  const Tensor self = local.tensor("self"), target = local.tensor("target");
  const int64_t classes = globalCount(local, {dims[1]}), reduction = local.integer("reduction");
  // An accelerator's kernel checks the targets as well as we could, if it sees all the classes.
  const bool onHost = self.is_meta() ? local.mesh.axes[0].backend.sharesCores : self.is_cpu();
  const bool checks = onHost || !local.axes({dims[1]}).empty();
  const Call own = checks ? onOwnClasses(local, dims[1]) : Call(local);
  const Tensor invalid = checks ? target.to(at::kLong)
                                      .clamp(0, classes - 1)
                                      .ne(target)
                                      .logical_and_(target.ne(local.integer("ignore_index")))
                                : Tensor();
  const std::string message = "a target is out of bounds for " + std::to_string(classes) + " classes";
  if (reduction == at::Reduction::None) {
    if (checks) checkIndices(invalid.any().logical_not(), message);
    return self.numel() > 0 ? own.run() : Stack{self.new_zeros(target.sizes()), self.new_zeros({})};
  }
  // A bad target travels with the totals, so that every rank raises.
  std::vector<Tensor> parts = totalsOf(own);
  if (checks) parts.push_back(invalid.sum(parts[0].scalar_type()));
  const Tensor totals = sumAcross(local, dims, at::stack(parts));
  if (checks) checkIndices(totals[2].eq(0), message);
  const Tensor loss = reduction == at::Reduction::Mean ? totals[0].div(totals[1]) : totals[0].clone();
  return {loss.to(self.dtype()), totals[1].to(self.dtype())};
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
    return backward ? onOwnClasses(local, dims[1]).run() : likelihoodOnPieces(local, dims);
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
