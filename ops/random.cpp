// Random numbers belong to the global tensor: every rank draws the whole, as one device would, and keeps its
// piece.
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include "ops/support.h"

namespace shardwright {
namespace {

// A valid probability, mean and deviation. These operators use up the same numbers whatever the values are.
constexpr double kFiller = 0.5;

Tensor standIn(const Tensor& tensor, const LayoutPtr& layout, bool read) {
  if (read && (tensor.sizes() != at::IntArrayRef(layout->shape()) || !tensor.is_non_overlapping_and_dense()))
    return gathered(tensor);
  const Tensor whole = at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options());
  if (read) {
    const Coordinates here = layout->mesh().here();
    put(whole.fill_(kFiller), Layout::whole(layout->mesh(), layout->shape())->box(here), layout->box(here),
        obtain(tensor, layout), false);
  }
  return whole;
}

Stack draw(const Call& call, bool readsFirst) {
  const Mesh& mesh = meshOf(call);
  const Tensor first = call[0].isTensor() ? call.tensor(0) : call.tensor(1);
  LayoutPtr layout = pieceOn(first, mesh).layout->settled();
  for (const IValue& value : call.args)
    if (value.isTensor() && value.toTensor().sizes() != first.sizes() && value.toTensor().numel() > 1)
      layout = Layout::whole(mesh, first.sizes().vec());

  Call plain = call;
  for (size_t k = 0; k < plain.args.size(); ++k)
    mapTensors(plain.args[k], [&](const Tensor& tensor) {
      return isSharded(tensor) ? standIn(tensor, layout, k > 0 || readsFirst) : tensor;
    });
  // A mask of bools takes the same draws in less memory.
  if (baseName(call.op) == "bernoulli_" && call["p"].isDouble() && first.is_cpu())
    plain[0] = at::empty_strided(first.sizes(), first.strides(), at::kBool);

  Stack results = plain.run();
  if (isInPlace(call)) {
    if (isSharded(first)) first.copy_(results[0].toTensor());
    return {first};
  }
  for (IValue& result : results) {
    const Tensor whole = result.toTensor();
    const bool fits = whole.sizes() == first.sizes() && !layout->isWhole();
    result = fits ? wrap(copyInOrder(obtain(whole, layout), whole.strides()), layout, whole.strides())
                  : wrapWhole(whole, mesh);
  }
  return results;
}

// As on one device, the winners of a race in which each class has an exponential clock.
std::optional<Stack> race(const Call& call) {
  const Tensor self = call.tensor(0);
  const int64_t count = call.integer("num_samples");
  if (self.dim() < 1 || self.dim() > 2 || !self.is_floating_point() || self.numel() == 0 || count < 1 ||
      count > self.size(-1) || (count > 1 && call.flag("replacement")))
    return std::nullopt;
  const Tensor valid = self.isfinite().logical_and_(self.ge(0)).all(-1).logical_and(self.gt(0).any(-1)).all();
  at::_assert_async(gathered(valid),
                    "probability tensor contains either `inf`, `nan` or element < 0, or sums to 0");
  const Tensor times =
      self.div(at::empty_like(self).exponential_(1, call["generator"].toOptional<at::Generator>()));
  return Stack{count == 1 ? times.argmax(-1, true) : std::get<1>(times.topk(count))};
}

SHARDWRIGHT_RULES(random) {
  kernel({"multinomial"}, race);
  kernel(
      {"bernoulli_", "bernoulli.p", "bernoulli.Tensor", "normal_", "normal_functional", "uniform", "random",
       "exponential", "cauchy", "log_normal", "geometric", "rand_like", "randn_like", "randint_like"},
      [](const Call& call) { return draw(call, false); });
  kernel({"bernoulli.", "normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor",
          "native_dropout", "_fused_dropout"},
         [](const Call& call) { return draw(call, true); });
}

}  // namespace
}  // namespace shardwright
