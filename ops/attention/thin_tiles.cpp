// Attention from its definition, for the thin tiles of a ring. Their scores are no larger than an operand.
#include <ATen/TensorOperators.h>

#include "ops/attention/attention.h"

namespace shardwright {

bool isTooThinForKernel(const Call& call) {
  return isAttentionKernel(call.op, "cudnn") &&
         (call.tensor("key").size(kSequence) == 1 ||
          (call.given("out") && call.tensor("query").size(kSequence) == 1));
}

Stack attendByFormula(const Call& call) {
  // The query heads that share a key head count as further rows of it.
  const Tensor key = widened(call.tensor("key")), value = widened(call.tensor("value"));
  const at::IntArrayRef sizes = call.tensor("query").sizes();
  const auto byKeyHead = [&](const Tensor& rows) {
    return widened(rows).reshape({sizes[0], key.size(kHead), -1, rows.size(kFeature)});
  };
  const auto byQueryHead = [&](const Tensor& rows) {
    return rows.reshape({sizes[0], sizes[kHead], sizes[kSequence], rows.size(kFeature)});
  };
  const double scale = call.real("scale", 1 / std::sqrt(static_cast<double>(sizes[kFeature])));
  const Tensor query = byKeyHead(call.tensor("query")) * scale;
  Tensor scores = byQueryHead(query.matmul(key.mT()));
  if (call.given("attn_bias")) scores = scores + call.tensor("attn_bias");
  if (!call.given("out")) {
    constexpr double kInfinity = std::numeric_limits<double>::infinity();
    const Tensor total = scores.logsumexp(-1, true);
    total.masked_fill_(total.eq(-kInfinity), kInfinity);
    return {byQueryHead(byKeyHead((scores - total).exp_()).matmul(value)), total.squeeze(-1)};
  }
  const Tensor weights = byKeyHead((scores - call.tensor("logsumexp")).exp_());
  const Tensor gradient = byKeyHead(call.tensor("grad_out"));
  const Tensor ofScores =
      weights * (gradient.matmul(value.mT()) - (gradient * byKeyHead(call.tensor("out"))).sum(-1, true));
  const at::ScalarType dtype = call.tensor("key").scalar_type();
  return {byQueryHead(ofScores.matmul(key) * scale), ofScores.mT().matmul(query).to(dtype),
          weights.mT().matmul(gradient).to(dtype)};
}

}  // namespace shardwright
