// Reductions. A sum over a split dim stays pending; the others exchange one partial result per rank.
#include <ATen/ops/linalg_vector_norm.h>
#include "ops/common/statistics.h"

namespace shardwright {
namespace {

struct Reduced {
  Shape positions;
  Dims dims;
};

Reduced reduce(Rule& r, Kind kind) {
  const Call& call = r.call();
  Dims dims = r.factors(r.dims(0));
  // all and any reduce nothing when given an empty list; the others reduce everything.
  const std::string name = baseName(call.op);
  const bool none = (name == "all" || name == "any") && call.given("dim") && call.ints("dim").empty();
  const Shape positions = none ? Shape() : dimsNamed(call, "dim", r.dims(0));
  for (const int64_t d : positions) r.setKind(dims[d], kind);
  if (call.tensor(0).numel() == 0) dims = wholeAt(dims, positions);
  r.in(0, dims).out(call.flag("keepdim") ? wholeAt(dims, positions)
                                         : pick(dims, otherDims(positions, r.dims(0))));
  return {positions, pick(dims, positions)};
}

bool keepsDtype(const Call& call) {
  return !call.given("dtype") || call["dtype"].toScalarType() == call.tensor(0).scalar_type();
}

void sum(Rule& r) {
  reduce(r, Kind::Sum);
  if (keepsDtype(r.call())) r.linear(0);
}

void mean(Rule& r) {
  const Reduced reduced = reduce(r, Kind::Masked);
  if (keepsDtype(r.call())) r.linear(0);
  r.onPieces = [=](const Local& local) {
    const at::ScalarType dtype = local.resultType;
    const Tensor total = local.tensor(0).to(dtype).sum(reduced.positions, local.flag("keepdim"),
                                                       at::isReducedFloatingType(dtype) ? at::kFloat : dtype);
    return Stack{total.div_(globalCount(local, reduced.dims)).to(dtype)};
  };
}

// Applies the operator to the piece, and `combine` to dim 0 of the ranks' stacked results.
using Combine = std::function<Tensor(const Tensor& shares, const Call& call, size_t result)>;

std::function<void(Rule&)> inTwoStages(const Combine& combine) {
  return [=](Rule& r) {
    r.onPieces = [=, reduced = reduce(r, Kind::Exchange)](const Local& local) {
      const Tensor self = local.tensor(0);
      Stack results = self.numel() > 0
                          ? local.run()
                          : Stack(local.op.schema().returns().size(),
                                  at::zeros(local.resultShape, self.options().dtype(local.resultType)));
      for (size_t k = 0; k < results.size(); ++k)
        results[k] = combine(shareAcross(local, reduced.dims, results[k].toTensor()).values, local, k)
                         .to(local.resultType);
      return results;
    };
  };
}

template <class F>
std::function<void(Rule&)> byShares(F combine) {
  return inTwoStages([=](const Tensor& shares, const Call&, size_t) { return combine(shares); });
}

Tensor combineNorms(const Tensor& shares, const Call& call, size_t) {
  const double order = call.real("ord", call.real("p", 2));
  return order == 0 ? shares.sum(0) : at::linalg_vector_norm(shares, order, 0);
}

void variance(Rule& r) {
  if (r.call().tensor(0).is_complex()) return static_cast<void>(reduce(r, Kind::Free));
  r.onPieces = [reduced = reduce(r, Kind::Exchange)](const Local& local) {
    const Moments moments = momentsAcross(local, reduced.dims, local.tensor(0), reduced.positions);
    const auto count = static_cast<double>(globalCount(local, reduced.dims));
    const Tensor spread =
        moments.variance.mul(count).div_(std::max(count - local.real("correction", 1), 0.0));
    Stack results{baseName(local.op).starts_with("std") ? spread.sqrt() : spread, moments.mean};
    results.resize(local.op.schema().returns().size());
    for (IValue& result : results) result = result.toTensor().reshape(local.resultShape).to(local.resultType);
    return results;
  };
}

// From an index into the piece's reduced dims, flattened, to one into the whole's.
Tensor globalIndex(const Local& local, const Dims& dims, Tensor rest) {
  Tensor index = at::zeros_like(rest);
  int64_t stride = 1;
  for (auto dim = dims.rbegin(); dim != dims.rend(); ++dim) {
    const Tensor held = local.indices(*dim, rest.device());
    index.add_(held.take(rest.remainder(held.numel())), stride);
    rest = rest.div(held.numel(), "floor");
    stride *= globalCount(local, {*dim});
  }
  return index;
}

// As on one device, NaN wins, and among equals the first does.
void extreme(Rule& r) {
  r.onPieces = [reduced = reduce(r, Kind::Exchange)](const Local& local) {
    const Tensor self = local.tensor(0);
    const bool largest = baseName(local.op).ends_with("max");
    Tensor value = self.new_zeros(local.resultShape), index = value.to(at::kLong);
    if (self.numel() > 0) {
      const bool flattens = !local.given("dim");
      const Tensor line = flattens ? self.reshape(-1) : self;
      const int64_t dim = flattens ? 0 : reduced.positions[0];
      std::tie(value, index) = largest ? line.max(dim) : line.min(dim);
      value = value.reshape(local.resultShape);
      index = globalIndex(local, reduced.dims, index).reshape(local.resultShape);
    }
    const Tensor values = shareAcross(local, reduced.dims, value).values;
    const Tensor indices = shareAcross(local, reduced.dims, index).values;
    value = largest ? values.amax(0) : values.amin(0);
    const Tensor loses = values.ne(value).logical_and_(values.eq(values));
    index = indices.masked_fill(loses, std::numeric_limits<int64_t>::max()).amin(0);
    return local.op.schema().returns().size() == 1 ? Stack{index} : Stack{value, index};
  };
}

SHARDWRIGHT_RULES(reductions) {
  rule({"sum"}, sum).remembersLayout();
  rule({"mean"}, mean).remembersLayout();
  rule({"nansum", "count_nonzero", "linalg__powsum"}, [](Rule& r) { reduce(r, Kind::Sum); });
  rule({"amax", "max."}, byShares([](const Tensor& shares) { return shares.amax(0); }));
  rule({"amin", "min."}, byShares([](const Tensor& shares) { return shares.amin(0); }));
  rule({"all", "_is_all_true"}, byShares([](const Tensor& shares) { return shares.all(0); }));
  rule({"any", "_is_any_true"}, byShares([](const Tensor& shares) { return shares.any(0); }));
  rule({"prod"}, byShares([](const Tensor& shares) { return shares.prod(0); }));
  rule({"logsumexp"}, byShares([](const Tensor& shares) { return shares.logsumexp(0); }));
  rule({"aminmax", "_aminmax"}, inTwoStages([](const Tensor& shares, const Call&, size_t result) {
         return result == 0 ? shares.amin(0) : shares.amax(0);
       }));
  rule({"linalg_vector_norm", "norm"}, inTwoStages(combineNorms));
  rule({"var", "std", "var_mean", "std_mean"}, variance);
  rule({"argmax", "argmin", "max.dim", "min.dim"}, extreme);
  // These need all of the reduced dim on one rank.
  rule({"median.dim", "nanmedian.dim", "mode", "kthvalue", "hash_tensor"}, [](Rule& r) {
    const Shape positions = dimsNamed(r.call(), "dim", r.dims(0));
    const Dims dims = wholeAt(r.factors(r.dims(0)), positions);
    r.in(0, dims).out(r.call().flag("keepdim") ? dims : pick(dims, otherDims(positions, r.dims(0))));
  });
  rule({"histc"}, [](Rule& r) {
    // Equal bounds stand for the data's own, which no rank knows alone.
    r.out({}).require(r.call().real("min") != r.call().real("max"));
    factorsOf(r, 0, Kind::Sum);
  }).readsScalars();
  composite({"dist"});
  kernel({"trace"}, [](const Call& call) -> std::optional<Stack> {
    const Tensor self = call.tensor(0);
    if (self.dim() != 2) return std::nullopt;
    return Stack{self.triu().tril_().sum()};
  }).declares("m n -> ");
}

}  // namespace
}  // namespace shardwright
