#include "ops/common/support.h"
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/searchsorted.h>

#include "plugin/comm/recording.h"

namespace shardwright {

Dims factorsOf(Rule& rule, Arg arg, Kind kind) {
  Dims dims = rule.factors(rule.dims(arg), kind);
  rule.in(arg, dims);
  return dims;
}

Shape dimsNamed(const Call& call, Arg arg, int64_t dims) {
  Shape named = call.ints(arg);
  for (int64_t& dim : named) dim = c10::maybe_wrap_dim(dim, dims);
  std::ranges::sort(named);
  return named.empty() || dims == 0 ? span(0, dims) : named;
}

Shape otherDims(const Shape& listed, int64_t dims) {
  Shape others = span(0, dims);
  std::erase_if(others, [&](int64_t dim) { return std::ranges::count(listed, dim) > 0; });
  return others;
}

Dims pick(const Dims& dims, const Shape& positions) {
  Dims picked;
  for (const int64_t position : positions) picked.push_back(dims[position]);
  return picked;
}

Dims wholeAt(Dims dims, const Shape& positions) {
  for (const int64_t position : positions)
    if (position >= 0 && position < std::ssize(dims)) dims[position] = {};
  return dims;
}

Dims operator+(Dims front, const Dims& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

void keepOtherDims(Rule& rule, const Shape& positions) {
  const Dims dims = wholeAt(rule.factors(std::ssize(rule.operands()[0].shape)), positions);
  for (const Operand& operand : rule.operands()) rule.in(operand.arg, dims);
  rule.out(dims);
}

Dims broadcastAll(Rule& rule, Kind kind) {
  int64_t count = 0;
  for (const Operand& operand : rule.operands()) count = std::max(count, std::ssize(operand.shape));
  Dims dims = rule.factors(count, kind);
  for (const Operand& operand : rule.operands()) rule.broadcast(operand.arg, dims);
  return dims;
}

void noFactors(Rule& rule) { rule.out({}); }

void elementwise(Rule& rule) { rule.out(broadcastAll(rule)); }

void likeFirstOperand(Rule& rule) {
  const Shape shape = rule.operands().at(0).shape;
  const Dims dims = rule.factors(std::ssize(shape));
  for (const Operand& operand : rule.operands())
    if (operand.shape == shape) rule.in(operand.arg, dims, operand.element);
  rule.out(dims).out({}, true);
}

bool splitsDim(const Tensor& tensor, int64_t dim) {
  return isSharded(tensor) && layoutOf(tensor)->splits(dim);
}

bool isInPlace(const Call& call) { return call.op.schema().is_mutable({c10::SchemaArgType::input, 0}); }

std::string baseName(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  return name.substr(name.rfind(':') + 1);
}

Tensor widened(const Tensor& tensor) {
  return at::isReducedFloatingType(tensor.scalar_type()) ? tensor.to(at::kFloat) : tensor;
}

Tensor alongDim(const Tensor& vector, int64_t dim, int64_t dims) {
  Shape shape(dims, 1);
  shape[dim] = vector.numel();
  return vector.view(shape);
}

Shape sizesWith(at::IntArrayRef sizes, int64_t dim, int64_t size) {
  Shape shape = sizes.vec();
  shape[dim] = size;
  return shape;
}

at::IntArrayRef imageOrder(const Tensor& input) {
  return input.suggest_memory_format() == at::MemoryFormat::Contiguous ? at::IntArrayRef() : input.strides();
}

void checkIndices(const Tensor& valid, const std::string& message) {
  if (valid.is_cpu() && !isRecording()) {
    TORCH_CHECK_INDEX(valid.item<bool>(), message);
  } else {
    at::_assert_async(valid, message);
  }
}

Lookup lookUp(const Tensor& indices, const IndexSet& held) {
  const Tensor wide = indices.to(at::kLong);
  if (held.empty()) return {wide.new_zeros(wide.sizes()), wide.new_zeros(wide.sizes(), at::kBool)};
  if (held.ranges().size() == 1) {
    const Tensor shifted = wide.sub(held.hull().begin), positions = shifted.clamp(0, held.size() - 1);
    return {positions, positions.eq(shifted)};
  }
  const Tensor members = indexTensor(held, indices.device());
  const Tensor positions = at::searchsorted(members, wide.contiguous()).clamp_max_(held.size() - 1);
  return {positions, members.take(positions).eq(wide)};
}

}  // namespace shardwright
