// Operators that work element by element, and which of them let a pending sum pass.
#include "ops/common/support.h"
#include "plugin/rules/magnitude.h"

namespace shardwright {
namespace {

void pointwise(Rule& r) {
  r.out(broadcastAll(r));
  r.runsOnEmpty = true;
}

bool isBounded(const IValue& factor) {
  const Magnitude size = magnitudeOf(factor);
  return size == Magnitude::Tiny || size == Magnitude::Moderate;
}

// A tensor of floats may hold an infinity, and a mask or a count cannot. In backward the result usually meets
// the same activations as the sum does, and would be paid for again.
void multiplyBy(Rule& r, Arg scaled, Arg factor) {
  const IValue& by = r.call()[factor];
  const bool counts = by.isTensor() && c10::isIntegralType(by.toTensor().scalar_type(), true) &&
                      (by.toTensor().numel() == 1 || !inBackward());
  if (counts || isBounded(by)) r.linear(scaled, Linearity::Multiplier);
}

void divideBy(Rule& r) {
  const Magnitude size = magnitudeOf(r.call()["other"]);
  if (size == Magnitude::Moderate || size == Magnitude::Huge) r.linear(0, Linearity::Multiplier);
}

void addTerms(Rule& r) {
  if (isBounded(r.call()["alpha"])) r.linear(0).linear(1);
}

bool widens(at::ScalarType from, at::ScalarType to) {
  return c10::isFloatingType(from) == c10::isFloatingType(to) && c10::promoteTypes(from, to) == to;
}

void cast(Rule& r) {
  pointwise(r);
  r.standsForOperand = true;
  const at::ScalarType from = r.call().tensor(0).scalar_type();
  const at::ScalarType to = r.call().given("dtype") ? r.call()["dtype"].toScalarType() : from;
  // In forward the sum is needed soon, and travels in fewer bytes before the cast. A gradient's must stay
  // pending.
  if (from == to || (inBackward() && !c10::isFloat8Type(from) && !c10::isFloat8Type(to) && widens(from, to)))
    r.linear(0);
}

std::optional<Stack> copy(const Call& call) {
  const Tensor self = call.tensor("self"), given = call.tensor("src");
  const Mesh& mesh = meshOf(call);
  const Tensor source = given.sizes() == self.sizes() ? given : given.expand(self.sizes());
  const Piece own = pieceOn(self, mesh);
  // A cast rounds, so it needs the finished sum.
  const LayoutPtr now = pieceOn(source, mesh).layout;
  const LayoutPtr from = source.dtype() == self.dtype() ? now : now->settled();
  if (own.layout != from && isSharded(self) && valueOf(self).isMovable()) {
    store(self, {emptyInOrder(from->localShape(), self.strides(), self.options()).copy_(obtain(source, from)),
                 from});
    return Stack{self};
  }
  const Tensor values = obtain(laidOut(source, from), own.layout);
  pieceOn(self, mesh).data.copy_(values, call.flag("non_blocking"));
  if (isSharded(self)) valueOf(self).written();
  return Stack{self};
}

std::optional<Stack> equal(const Call& call) {
  const Tensor self = call.tensor("self"), other = call.tensor("other");
  return Stack{self.sizes() == other.sizes() && self.eq(other).all().item<bool>()};
}

bool isPointwise(const c10::OperatorHandle& op) {
  const auto isTensor = [](const c10::Argument& result) {
    return result.type()->kind() == c10::TypeKind::TensorType;
  };
  return op.hasTag(at::Tag::pointwise) && !op.hasTag(at::Tag::nondeterministic_seeded) &&
         std::ranges::all_of(op.schema().returns(), isTensor);
}

SHARDWRIGHT_RULES(pointwise) {
  family(isPointwise).then(pointwise);
  // PyTorch leaves the tag off these, or off their in-place forms.
  rule({"abs",
        "copysign",
        "eq",
        "ne",
        "ge",
        "gt",
        "le",
        "lt",
        "gcd",
        "lcm",
        "heaviside",
        "xlogy",
        "floor_divide",
        "gelu",
        "mish",
        "threshold",
        "hardswish",
        "masked_fill",
        "fill",
        "rsub",
        "complex",
        "polar",
        "_add_relu",
        "__irshift__",
        "_prelu_kernel",
        "_prelu_kernel_backward",
        "_masked_scale",
        "_dirichlet_grad",
        "_standard_gamma_grad",
        "elu_backward",
        "hardshrink_backward",
        "hardsigmoid_backward",
        "hardswish_backward",
        "hardtanh_backward",
        "leaky_relu_backward",
        "mish_backward",
        "softplus_backward",
        "softshrink_backward",
        "rrelu_with_noise_backward",
        "log_sigmoid_forward",
        "lift_fresh_copy"},
       pointwise);
  rule({"log_sigmoid_backward"}, [](Rule& r) {
    // CUDA leaves the buffer empty.
    r.einsum(r.shape("buffer") == r.shape("self") ? "..., ..., ... -> ..." : "..., ... -> ...");
  });

  rule({"clone", "neg", "_conj_physical", "conj_physical"}, pointwise).linear();
  rule({"add.Tensor", "sub.Tensor"}, pointwise).then(addTerms);
  rule({"mul.Tensor"}, pointwise).then([](Rule& r) { multiplyBy(r, 0, 1), multiplyBy(r, 1, 0); });
  rule({"mul.Scalar"}, pointwise).then([](Rule& r) { multiplyBy(r, 0, 1); });
  rule({"div.Tensor", "div.Scalar"}, pointwise).then(divideBy);
  rule({"zero"}, pointwise).then([](Rule& r) { r.linear(0, Linearity::Unread); });
  rule({"_to_copy"}, cast);

  kernel({"copy_"}, copy).declares(elementwise);
  kernel({"copy"}, [](const Call& call) {
    return Stack{call.tensor(0).clone().copy_(call.tensor(1))};
  }).declares(elementwise);
  kernel({"equal"}, equal).declares("..., ... -> ");
  composite({"allclose"});
}

}  // namespace
}  // namespace shardwright
