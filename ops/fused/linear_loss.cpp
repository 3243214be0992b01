// The cross entropy of a linear layer's outputs, a slice of rows at a time, so that those are never whole.
//
// Forward keeps two numbers for each row: the logsumexp of its logits, and its target's logit. Backward makes
// each slice again.
//
// The logits are `scale * outputs`, or `cap * tanh(scale * outputs)` if `cap` is not 0.
#include <ATen/Context.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/ones_like.h>
#include <torch/csrc/autograd/custom_function.h>

#include "ops/common/statistics.h"
#include "ops/fused/logit_engine.h"
#include "plugin/operators.h"
#include "plugin/training/samples.h"

namespace shardwright::fused {
namespace {

using MaybeTensor = std::optional<Tensor>;
using Triple = std::tuple<Tensor, Tensor, Tensor>;

// Each slice reads all of the weight and of its gradient, so short ones would be bound by memory.
constexpr int64_t kSlices = 8, kFewestRows = 256, kMostRows = 2048;

template <class F>
void forEachSlice(int64_t rows, int64_t wanted, const F& f) {
  const int64_t step = wanted > 0 ? wanted : std::clamp(ceilDiv(rows, kSlices), kFewestRows, kMostRows);
  for (int64_t begin = 0; begin < rows; begin += step)
    f([=](const Tensor& tensor) { return tensor.slice(0, begin, begin + step); });
}

// The engine, if it takes such outputs and the rows' numbers beside them. It reads the outputs where they
// lie.
LogitEngine* engineForLogits(const Tensor& outputs, const Tensor& target, at::TensorList floats) {
  LogitEngine* engine = LogitEngine::installed;
  const auto isColumn = [&](const Tensor& own, at::ScalarType dtype) {
    return isPlain(own) && own.device() == outputs.device() && own.scalar_type() == dtype &&
           own.is_contiguous() && own.sizes() == at::IntArrayRef{outputs.size(0)};
  };
  const bool fits = at::toOpMathType(outputs.scalar_type()) == at::kFloat && outputs.is_contiguous() &&
                    isPlain(outputs) && isColumn(target, at::kLong) &&
                    std::ranges::all_of(floats, [&](const Tensor& own) { return isColumn(own, at::kFloat); });
  return engine != nullptr && fits && engine->runsOn(outputs.device()) ? engine : nullptr;
}

LogitRows rowsOf(const Tensor& outputs, const Tensor& target, const Tensor& total, double scale, double cap) {
  return {outputs.mutable_data_ptr(),     outputs.size(0),         outputs.size(1),
          static_cast<float>(scale),      static_cast<float>(cap), target.const_data_ptr<int64_t>(),
          total.mutable_data_ptr<float>()};
}

// It may use up `outputs`.
Tensor logitsOf(const Tensor& outputs, double scale, double cap) {
  const Tensor scaled = scale == 1 ? widened(outputs) : widened(outputs).mul_(scale);
  return cap == 0 ? scaled : scaled.tanh_().mul_(cap);
}

// The derivative of cap * tanh(x), from its value.
Tensor slopeOfCap(const Tensor& logits, double cap) { return logits.square().div_(-cap).add_(cap); }

void findTotals(const Tensor& outputs, const Tensor& target, const Tensor& total, const Tensor& picked,
                double scale, double cap) {
  if (LogitEngine* engine = engineForLogits(outputs, target, {total, picked})) {
    LogitRows rows = rowsOf(outputs, target, total, scale, cap);
    rows.picked = picked.mutable_data_ptr<float>();
    return engine->run(rows, outputs.scalar_type(), outputs.device());
  }
  const Tensor logits = logitsOf(outputs, scale, cap), top = logits.amax(1).nan_to_num_(0, 0, 0);
  picked.copy_(logits.gather(1, target.clamp_min(0).unsqueeze(1)).squeeze(1)).masked_fill_(target.lt(0), 0);
  total.copy_(logits.sub_(top.unsqueeze(1)).exp_().sum(1).log_().add_(top));
}

// The gradient of `outputs`, which it may use up. It may have a wider dtype.
Tensor slopesOf(const Tensor& outputs, const Tensor& target, const Tensor& total, const Tensor& factors,
                const Tensor& picks, double scale, double cap) {
  if (LogitEngine* engine = engineForLogits(outputs, target, {total, factors, picks})) {
    LogitRows rows = rowsOf(outputs, target, total, scale, cap);
    rows.factors = factors.const_data_ptr<float>();
    rows.picks = picks.const_data_ptr<float>();
    engine->run(rows, outputs.scalar_type(), outputs.device());
    return outputs;
  }
  const Tensor logits = logitsOf(outputs, scale, cap), ofCap = cap == 0 ? Tensor() : slopeOfCap(logits, cap);
  const Tensor slopes = logits.sub_(total.unsqueeze(1)).exp_().mul_(factors.unsqueeze(1));
  const Tensor column = target.clamp_min(0).unsqueeze(1);
  slopes.scatter_(1, column, slopes.gather(1, column).add_(picks.unsqueeze(1)));
  return cap == 0 ? slopes : slopes.mul_(ofCap);
}

// `sum` has at least float32.
void addProduct(Tensor sum, const Tensor& left, const Tensor& right) {
  if (sum.dtype() == left.dtype()) {
    sum.addmm_(left, right);
  } else if (LogitEngine::installed != nullptr && LogitEngine::installed->runsOn(sum.device()) &&
             !at::globalContext().allowFP16AccumulationCuBLAS()) {
    at::addmm_out(sum, sum, left, right, sum.scalar_type());
  } else {
    sum.add_(left.mm(right));
  }
}

// A negative target picks nothing.
std::tuple<Tensor, Tensor> logitTotals(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                                       const Tensor& target, int64_t rows, double scale, double cap) {
  const auto options = input.options().dtype(at::toOpMathType(input.scalar_type()));
  const Tensor total = at::empty({input.size(0)}, options).fill_(-INFINITY), picked = at::zeros_like(total);
  if (weight.size(0) == 0 || input.is_meta()) return {total, picked};
  forEachSlice(input.size(0), rows, [&](const auto& of) {
    findTotals(at::linear(of(input), weight, bias), of(target), of(total), of(picked), scale, cap);
  });
  return {total, picked};
}

// A gradient that is not wanted has no elements.
Triple logitTotalsBackward(const Tensor& ofTotal, const Tensor& ofPicked, const Tensor& input,
                           const Tensor& weight, const MaybeTensor& bias, const Tensor& target,
                           const Tensor& total, int64_t rows, bool wantsWeight, double scale, double cap) {
  const Tensor ofInput = at::zeros(input.sizes(), input.options());
  const Tensor ofWeight = at::zeros(wantsWeight ? weight.sizes() : at::IntArrayRef{0}, total.options());
  const Tensor ofBias = at::zeros({weight.size(0)}, total.options());
  const Tensor picks = ofPicked.masked_fill(target.lt(0), 0).mul_(scale), factors = ofTotal * scale;
  forEachSlice(weight.size(0) == 0 || input.is_meta() ? 0 : input.size(0), rows, [&](const auto& of) {
    Tensor slopes = slopesOf(at::linear(of(input), weight, bias), of(target), of(total), of(factors),
                             of(picks), scale, cap);
    if (bias && bias->defined()) ofBias.add_(slopes.sum(0, false, ofBias.scalar_type()));
    slopes = slopes.to(input.dtype());
    of(ofInput).addmm_(slopes, weight);
    if (wantsWeight) addProduct(ofWeight, slopes.t(), of(input));
  });
  return {ofInput, ofWeight.to(weight.dtype()), ofBias.to(weight.dtype())};
}

Call onOwnWords(const Local& local, Dim words) {
  const Lookup lookup = lookUp(local.tensor("target"), local.indices(words, local.mesh.here()));
  return local.with("target", at::where(lookup.found, lookup.positions, -1));
}

void totalsRule(Rule& r) {
  const Dim rows = r.factor(), words = r.factor(Kind::Exchange);
  r.in("input", {rows}).in("weight", {words}).in("bias", {words}).in("target", {rows}).out({rows});
  r.runsOnEmpty = true;
  r.multiplyAdds = static_cast<double>(r.shape("input")[0]) * static_cast<double>(product(r.shape("weight")));
  r.onPieces = [words](const Local& local) {
    const Stack own = onOwnWords(local, words).run();
    const Tensor all = shareAcross(local, {words}, at::stack({own[0].toTensor(), own[1].toTensor()})).values;
    return Stack{all.select(1, 0).logsumexp(0), all.select(1, 1).sum(0)};
  };
}

void totalsBackwardRule(Rule& r) {
  const Dim rows = r.factor(Kind::Sum), words = r.factor(Kind::Masked);
  for (const char* name : {"of_total", "of_picked", "input", "target", "total"}) r.in(name, {rows});
  r.in("weight", {words}).in("bias", {words});
  r.out({rows}).out(r.call().flag("wants_weight") ? Dims{words} : Dims()).out({words});
  r.runsOnEmpty = true;
  r.onPieces = [words](const Local& local) { return onOwnWords(local, words).run(); };
}

SHARDWRIGHT_RULES(linearLoss) {
  rule({"shardwright::logit_totals"}, totalsRule);
  rule({"shardwright::logit_totals_backward"}, totalsBackwardRule);
}

}  // namespace

// Outside the anonymous namespace, as users see this name in grad_fn.
struct LogitTotals : torch::autograd::Function<LogitTotals> {
  static torch::autograd::variable_list forward(torch::autograd::AutogradContext* context,
                                                const Tensor& input, const Tensor& weight,
                                                const MaybeTensor& bias, const Tensor& target, int64_t rows,
                                                double scale, double cap) {
    static const auto op = typedOperator("shardwright::logit_totals", logitTotals);
    const auto [total, picked] = op.call(input, weight, bias, target, rows, scale, cap);
    context->save_for_backward({input, weight, bias.value_or(Tensor()), target, total});
    context->saved_data["rows"] = rows;
    context->saved_data["scale"] = scale;
    context->saved_data["cap"] = cap;
    return {total, picked};
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    static const auto op = typedOperator("shardwright::logit_totals_backward", logitTotalsBackward);
    const torch::autograd::variable_list kept = context->get_saved_variables();
    const Tensor &input = kept[0], &weight = kept[1], &target = kept[3];
    const MaybeTensor bias = kept[2].defined() ? MaybeTensor(kept[2]) : std::nullopt;
    const double scale = context->saved_data["scale"].toDouble(), cap = context->saved_data["cap"].toDouble();
    const c10::impl::ExcludeDispatchKeyGuard noAutocast(c10::autocast_dispatch_keyset);
    if (at::GradMode::is_enabled()) {  // For a second backward, these steps must be differentiable.
      const Tensor scaled = widened(at::linear(input, weight, bias)) * scale;
      const Tensor logits = cap == 0 ? scaled : scaled.tanh() * cap;
      const Tensor picks = gradients[1].masked_fill(target.lt(0), 0).unsqueeze(1);
      const Tensor ofLogits = (logits.softmax(1) * gradients[0].unsqueeze(1))
                                  .scatter_add(1, target.clamp_min(0).unsqueeze(1), picks);
      const Tensor slope =
          ((cap == 0 ? ofLogits : ofLogits * slopeOfCap(logits, cap)) * scale).to(input.dtype());
      return {slope.mm(weight), slope.t().mm(input), bias ? slope.sum(0) : Tensor(), {}, {}, {}, {}};
    }
    const bool wantsWeight = context->needs_input_grad(1);
    const auto [ofInput, ofWeight, ofBias] =
        op.call(gradients[0], gradients[1], input, weight, bias, target, kept[4],
                context->saved_data["rows"].toInt(), wantsWeight, scale, cap);
    return {ofInput, wantsWeight ? ofWeight : Tensor(), bias ? ofBias : Tensor(), {}, {}, {}, {}};
  }
};

namespace {

// The result has at least float32. With `rows` 0, it chooses the slices' length.
Tensor linearLoss(const Tensor& input, const Tensor& weight, const MaybeTensor& bias, const Tensor& target,
                  const MaybeTensor& classWeights, std::string_view reduction, int64_t ignored, int64_t rows,
                  double scale, double cap) {
  const c10::impl::ExcludeDispatchKeyGuard noAutocast(c10::autocast_dispatch_keyset);
  // No operator sees these with their history, as they go into a custom function.
  for (const Tensor& operand : {input, weight, bias.value_or(Tensor())})
    if (operand.defined()) watchGradient(operand);
  const int64_t words = weight.size(0);
  const Tensor skipped = target.eq(ignored), valid = target.clamp(0, words - 1);
  const Tensor isWrong = valid.ne(target).logical_and(skipped.logical_not());
  checkIndices(gathered(isWrong.any()).logical_not(),
               text("a target is out of bounds for ", words, " classes"));
  const auto totals =
      LogitTotals::apply(input, weight, bias, valid.masked_fill(skipped, -1), rows, scale, cap);
  const bool weighs = classWeights && classWeights->defined();
  const Tensor shares = (weighs ? classWeights->index_select(0, valid) : at::ones_like(valid))
                            .to(totals[0].dtype())
                            .masked_fill(skipped, 0);
  const Tensor losses = ((totals[0] - totals[1]) * shares).masked_fill(skipped, 0);
  return reduction == "none" ? losses : reduction == "sum" ? losses.sum() : losses.sum() / shares.sum();
}

// For PyTorch's two operators behind linear_cross_entropy. The first also returns gradients, for its own
// formula, which is not used here.
void chunkedByPyTorch(const c10::OperatorHandle& op, Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const Call call{op, torch::jit::pop(*stack, schema.arguments().size())};
  const auto maybe = [&](const char* name) {
    return call.given(name) ? MaybeTensor(call.tensor(name)) : std::nullopt;
  };
  const Tensor input = call.tensor("input"), weight = call.tensor("linear_weight"),
               target = call.tensor("target");
  const std::string reduction = call.given("reduction") ? call["reduction"].toStringRef() : "none";
  const int64_t way = reduction == "none"  ? at::Reduction::None
                      : reduction == "sum" ? at::Reduction::Sum
                                           : at::Reduction::Mean;
  const Tensor loss =
      target.is_floating_point()
          ? at::cross_entropy_loss(at::linear(input, weight, maybe("linear_bias")), target, maybe("weight"),
                                   way)
          : linearLoss(input, weight, maybe("linear_bias"), target, maybe("weight"), reduction,
                       call.integer("ignore_index"), call.integer("batch_chunk_size"), 1, 0);
  stack->emplace_back(loss.to(input.dtype()));
  for (size_t k = 1; k < schema.returns().size(); ++k) stack->emplace_back(at::empty({0}, input.options()));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.def(
      "logit_totals(Tensor input, Tensor weight, Tensor? bias, Tensor target, int rows, float scale=1., "
      "float cap=0.) -> (Tensor, Tensor)");
  m.def(
      "logit_totals_backward(Tensor of_total, Tensor of_picked, Tensor input, Tensor weight, Tensor? bias, "
      "Tensor target, Tensor total, int rows, bool wants_weight, float scale=1., float cap=0.) -> "
      "(Tensor, Tensor, Tensor)");
  m.impl("logit_totals", c10::DispatchKey::CompositeExplicitAutograd, logitTotals);
  m.impl("logit_totals_backward", c10::DispatchKey::CompositeExplicitAutograd, logitTotalsBackward);
  m.def(
      "linear_loss(Tensor input, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weights, "
      "str reduction, int ignore_index, int rows, float scale=1., float cap=0.) -> Tensor",
      linearLoss);
}

SHARDWRIGHT_FIRST_USE_IMPL(torch_nn, m) {
  for (const char* name :
       {"_linear_cross_entropy_batch_chunked", "_linear_cross_entropy_batch_chunked_no_reduction"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&chunkedByPyTorch>());
}

}  // namespace shardwright::fused
