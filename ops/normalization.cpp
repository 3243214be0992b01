// Layer, RMS, group and batch normalisation. Along a split dim, ranks exchange statistics instead of data.
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/native_batch_norm_backward.h>
#include <ATen/ops/ones_like.h>
#include "ops/common/statistics.h"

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

// Which dims of a piece the statistics span: those that share one weight, and those that the weight spans
// too.
struct Span {
  Dims dims;
  Shape shared, weighted;

  Shape positions() const {
    Shape all = weighted;
    all.insert(all.end(), shared.begin(), shared.end());
    return all;
  }

  // The elements of all ranks that go into one statistic.
  double count(const Local& local, const Tensor& piece) const {
    int64_t total = globalCount(local, pick(dims, positions()));
    for (const int64_t d : positions()) total *= dims[d].factor < 0 ? piece.size(d) : 1;
    return static_cast<double>(total);
  }
};

struct Normalised {
  Tensor output, mean, variance, inverseDeviation;
};

// The weight and the bias, where defined, broadcast against the piece.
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

// The gradients of the input, the weight and the bias. The last two are yet to be summed over the batch.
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

// Statistics are float32 beside half-precision data on a GPU, and wherever the weight is.
at::ScalarType statisticsType(const Call& call) {
  const Tensor input = call.tensor("input");
  for (const char* name : {"weight", "bias", "running_mean"})
    if (call.given(name) && call.tensor(name).dtype() != input.dtype())
      return call.tensor(name).scalar_type();
  return input.is_cpu() || !at::isReducedFloatingType(input.scalar_type()) ? input.scalar_type() : at::kFloat;
}

Stack gradients(const Local& local, const std::array<Tensor, 3>& raw, const Shape& batch,
                at::IntArrayRef shape) {
  Stack results{raw[0].defined() ? raw[0].reshape(local.tensor("input").sizes()) : Tensor()};
  const Tensor like = local.tensor(local.given("weight") ? "weight" : local.given("bias") ? "bias" : "input");
  for (size_t k = 1; k < 3; ++k)
    results.emplace_back(local.wants(k) ? sumOver(raw[k], batch).reshape(shape).to(like.dtype()) : Tensor());
  return results;
}

void layerNorm(Rule& r) {
  const bool backward = r.call().given("grad_out");
  const int64_t count = r.dims("input"), first = count - std::ssize(r.call().ints("normalized_shape"));
  if (!r.require(first >= 0 && r.call().tensor("input").numel() > 0)) return;
  const bool rms = baseName(r.call().op).starts_with("_fused_rms");
  const Dims batch = r.factors(first, backward ? Kind::Sum : Kind::Free);
  const Dims inner = rms ? Dims(count - first) : r.factors(count - first, Kind::Exchange),
             dims = batch + inner;
  r.in("input", dims)
      .in("grad_out", dims)
      .in("weight", inner)
      .in("bias", inner)
      .in("mean", batch)
      .in("rstd", batch);
  r.sizes("normalized_shape", inner).out(dims).out(backward ? inner : batch);
  r.onPieces = [=, line = Span{dims, {}, span(first, count)}](const Local& local) -> Stack {
    const Tensor input = local.tensor("input"), weight = local.tensor("weight");
    if (backward) {
      const auto raw = normaliseBackward(local, line, local.tensor("grad_out"), input, weight,
                                         local.tensor("mean"), local.tensor("rstd"));
      return gradients(local, raw, span(0, first), input.sizes().slice(first));
    }
    const Normalised n = normalise(local, line, input, weight, local.tensor("bias"));
    return {n.output, n.mean.to(statisticsType(local)), n.inverseDeviation.to(statisticsType(local))};
  };
}

Tensor perChannel(const Call& call, Arg arg, int64_t dims) {
  return call.given(arg) ? alongDim(call.tensor(arg), 1, dims) : Tensor();
}

Stack batchNormOnPieces(const Local& local, const Span& line) {
  const Tensor input = local.tensor("input");
  const Normalised n = normalise(local, line, input, perChannel(local, "weight", input.dim()),
                                 perChannel(local, "bias", input.dim()));
  const double count = line.count(local, input), momentum = local.real("momentum");
  const auto update = [&](Arg arg, const Tensor& value) {
    if (!local.given(arg)) return;
    // Unlike lerp, this keeps an infinity.
    const Tensor running = local.tensor(arg);
    running.copy_(value.view(-1).mul(momentum).add_(running, 1 - momentum));
  };
  update("running_mean", n.mean);
  update("running_var", n.variance.mul(count / (count - 1)));
  return {n.output, n.mean.view(-1).to(statisticsType(local)),
          n.inverseDeviation.view(-1).to(statisticsType(local))};
}

void batchNorm(Rule& r) {
  const bool backward = r.call().given("grad_out"),
             training = r.call().flag("training") || r.call().flag("train");
  const int64_t count = r.dims("input");
  if (!r.require(count >= 2 && r.call().tensor("input").numel() > 0)) return;
  const Dims dims = factorsOf(r, "input", training ? Kind::Exchange : backward ? Kind::Sum : Kind::Free);
  const Dims channel{dims[1]};
  r.setKind(dims[1], Kind::Free);
  for (const char* name : {"weight", "bias", "running_mean", "running_var", "save_mean", "save_invstd"})
    if (r.call().given(name) && r.call().tensor(name).numel() > 0) r.in(name, channel);
  if (!training) r.untouched("running_mean").untouched("running_var");
  r.in("grad_out", dims).out(dims).out(channel, !backward);
  r.onPieces = [=, line = Span{dims, otherDims({1}, count), {}}](const Local& local) {
    if (!backward) return batchNormOnPieces(local, line);
    const auto raw = normaliseBackward(
        local, line, local.tensor("grad_out"), local.tensor("input"), perChannel(local, "weight", count),
        perChannel(local, "save_mean", count), perChannel(local, "save_invstd", count));
    return gradients(local, raw, {}, {-1});
  };
}

// Works on [batch, group, channel of the group, space...].
Stack groupNormOnPieces(const Local& local, const Dims& dims, bool backward) {
  const Tensor input = local.tensor("input");
  const int64_t width = dims[1].inner, groups = input.size(1) / width, count = input.dim() + 1;
  const auto grouped = [&](const Tensor& tensor) { return tensor.unflatten(1, {groups, width}); };
  const auto parameter = [&](Arg arg) {
    return local.given(arg) ? grouped(perChannel(local, arg, count - 1)) : Tensor();
  };
  const Span line{Dims{dims[0], dims[1], Dim{}} + pick(dims, span(2, count - 1)), span(3, count), {2}};
  if (!backward) {
    const Normalised n = normalise(local, line, grouped(input), parameter("weight"), parameter("bias"));
    const auto saved = [&](const Tensor& statistic) {
      return statistic.view({input.size(0), groups})
          .to(input.is_cpu() ? statisticsType(local) : input.scalar_type());
    };
    return {n.output.flatten(1, 2), saved(n.mean), saved(n.inverseDeviation)};
  }
  Shape shape(count, 1);
  shape[0] = input.size(0);
  shape[1] = groups;
  const auto raw =
      normaliseBackward(local, line, grouped(local.tensor("grad_out")), grouped(input), parameter("weight"),
                        local.tensor("mean").reshape(shape), local.tensor("rstd").reshape(shape));
  return gradients(local, raw, {0}, {input.size(1)});
}

// The operator is told the size of its space, so it cannot be probed on a smaller one.
Stack groupNormAcross(const Local& local, const Dims& dims, bool backward) {
  const Tensor input = local.tensor("input");
  Local pieces = local;
  for (IValue& value : pieces.args) mapTensors(value, pieceOf);
  Stack results = groupNormOnPieces(pieces, dims, backward);
  const Shape small = backward ? Shape{input.size(1)} : Shape{input.size(0), local.integer("group")};
  // One device's result lies in the memory format that is nearest to the input's order.
  const Tensor like = at::empty(input.sizes(), at::device(at::kMeta), input.suggest_memory_format());
  for (size_t k = 0; k < results.size(); ++k)
    mapTensors(results[k], [&](const Tensor& piece) {
      return wrap(piece, local.layout(k, k == 0 ? input.sizes().vec() : small), like.strides());
    });
  return results;
}

void groupNorm(Rule& r) {
  const bool backward = r.call().given("grad_out");
  const Shape shape = r.shape("input");
  const int64_t groups = r.call().integer("group");
  if (!r.require(shape.size() >= 2 && groups > 0 && product(shape) > 0 &&
                 product(shape, 2) == r.call().integer("HxW")))
    return;
  const Dim batch = r.factor(backward ? Kind::Sum : Kind::Free), group = r.factor(),
            channel = group.times(shape[1] / groups);
  const Dims dims = Dims{batch, channel} + r.factors(std::ssize(shape) - 2, Kind::Exchange);
  r.in("input", dims).in("grad_out", dims).in("weight", {channel}).in("bias", {channel});
  r.in("mean", {batch, group})
      .in("rstd", {batch, group})
      .sizes("N", {batch})
      .sizes("C", {channel})
      .sizes("group", {group});
  r.out(dims).out(backward ? Dims{channel} : Dims{batch, group}).needsTrueSizes = true;
  r.needsDensePieces = true;  // in torch 2.11
  r.across = [=](const Local& local) { return groupNormAcross(local, dims, backward); };
}

// The variants for cuDNN and for graphs add a scratch tensor, which only their own backward would read.
std::optional<Stack> asNativeBatchNorm(const Call& call) {
  const std::string name = baseName(call.op);
  const bool training = call.flag("training") || name == "_batch_norm_with_update";
  const auto [output, mean, inverse] = at::native_batch_norm(
      call.tensor("input"), call.tensor("weight"), call.tensor("bias"), call.tensor("running_mean"),
      call.tensor("running_var"), training, call.real("momentum", call.real("exponential_average_factor")),
      call.real("eps", call.real("epsilon")));
  Stack results{output, mean, inverse, at::empty({0}, output.options().dtype(at::kByte))};
  results.resize(call.op.schema().returns().size());
  return results;
}

// The CPU's kernel misreads an operand that has its channels last, if a dim of size 1 hides that.
std::optional<Stack> inPlainOrder(const Call& call) {
  for (const char* name : {"input", "grad_out"}) {
    const Tensor operand = call.tensor(name);
    if (operand.is_cpu() && operand.dim() >= 4 && !operand.is_contiguous() && imageOrder(operand).empty())
      return call.with(name, operand.contiguous()).run();
  }
  return std::nullopt;
}

std::optional<Stack> asNativeBatchNormBackward(const Call& call) {
  const bool cudnn = call.given("grad_output");
  const std::array<bool, 3> wanted{cudnn || call.wants(0), cudnn || call.wants(1), cudnn || call.wants(2)};
  const auto [input, weight, bias] = at::native_batch_norm_backward(
      call.tensor(cudnn ? "grad_output" : "grad_out"), call.tensor("input"), call.tensor("weight"),
      call.tensor("running_mean"), call.tensor("running_var"), call.tensor("save_mean"),
      call.tensor("save_var"), cudnn || call.flag("update"), call.real("eps", call.real("epsilon")), wanted);
  return Stack{input, weight, bias};
}

SHARDWRIGHT_RULES(normalization) {
  rule({"native_layer_norm", "native_layer_norm_backward", "_fused_rms_norm", "_fused_rms_norm_backward"},
       layerNorm);
  rule({"native_group_norm", "native_group_norm_backward"}, groupNorm);
  rule({"native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training"}, batchNorm);
  kernel({"native_batch_norm_backward"}, inPlainOrder).then(batchNorm);
  kernel({"cudnn_batch_norm", "_batch_norm_with_update", "_batch_norm_no_update"}, asNativeBatchNorm)
      .declares(likeFirstOperand)
      .evenIfWhole();
  kernel({"cudnn_batch_norm_backward", "batch_norm_backward"}, asNativeBatchNormBackward)
      .declares(likeFirstOperand)
      .evenIfWhole();
  rule({"_weight_norm_interface", "_weight_norm_interface_backward", "renorm"},
       [](Rule& r) { keepOtherDims(r, otherDims({r.call().dim("dim", r.dims(0))}, r.dims(0))); });
}

}  // namespace
}  // namespace shardwright
