// Advanced indexing, and writing by index. The dims that the indices do not touch keep their splits.
#include "ops/common/support.h"

namespace shardwright {
namespace {

using Indices = c10::List<std::optional<Tensor>>;

std::vector<Tensor> indicesOf(const Call& call) {
  std::vector<Tensor> indices;
  for (const IValue& index : call["indices"].toListRef())
    indices.push_back(index.isNone() ? Tensor() : index.toTensor());
  return indices;
}

bool isMask(const Tensor& index) {
  return index.defined() && (index.scalar_type() == at::kBool || index.scalar_type() == at::kByte);
}

// The dims of self[indices]. Those that the indices form replace the indexed dims if these are adjacent, and
// otherwise come first.
Dims indexedDims(Rule& r, Kind kind, Dims* own) {
  const std::vector<Tensor> indices = indicesOf(r.call());
  Shape indexed;
  int64_t count = 0;
  for (int64_t d = 0; d < std::ssize(indices); ++d) {
    if (!indices[d].defined()) continue;
    indexed.push_back(d);
    count = std::max(count, indices[d].dim());
  }
  if (!r.require(!indexed.empty() && std::ssize(indices) <= r.dims(0) &&
                 std::ranges::none_of(indices, isMask)))
    return {};
  *own = wholeAt(r.factors(r.dims(0)), indexed);
  const Dims formed = r.factors(count, kind);
  r.in(0, *own).broadcast("indices", formed);
  Dims result = pick(*own, otherDims(indexed, r.dims(0)));
  const bool adjacent = indexed.back() - indexed.front() + 1 == std::ssize(indexed);
  result.insert(result.begin() + (adjacent ? indexed.front() : 0), formed.begin(), formed.end());
  return result;
}

void index(Rule& r) {
  Dims own;
  r.out(indexedDims(r, Kind::Free, &own)).linear(0);
}

void indexPut(Rule& r) {
  Dims own;
  const Dims written = indexedDims(r, r.call().flag("accumulate") ? Kind::Sum : Kind::Free, &own);
  // Values may have extra leading dims of size 1.
  r.broadcast("values", Dims(std::max<int64_t>(r.dims("values") - std::ssize(written), 0)) + written);
  // No made-up index may stand in for an empty piece, since one value may serve all indices.
  r.out(own).addend(0).runsOnEmpty = r.call().flag("accumulate");
}

// How many elements a mask picks decides the result's shape, so every rank needs the mask, but not the data.
std::optional<Stack> withoutMasks(const Call& call) {
  const std::vector<Tensor> indices = indicesOf(call);
  if (std::ranges::none_of(indices, isMask)) return std::nullopt;
  const Tensor self = call.tensor(0), values = call.tensor("values");
  const bool fills = values.defined() && values.numel() == 1 && values.dtype() == self.dtype() &&
                     !call.flag("accumulate") && std::ranges::count_if(indices, &Tensor::defined) == 1;
  Indices plain;
  for (const Tensor& given : indices) {
    if (!isMask(given)) {
      plain.push_back(given.defined() ? std::optional(given) : std::nullopt);
      continue;
    }
    const size_t at = plain.size();
    if (given.dim() == 0 || static_cast<int64_t>(at) + given.dim() > self.dim() ||
        given.sizes() != self.sizes().slice(at, given.dim()))
      return std::nullopt;
    if (fills) {
      Tensor mask = given.to(self.device(), at::kBool);
      while (static_cast<int64_t>(at) + mask.dim() < self.dim()) mask = mask.unsqueeze(-1);
      return Stack{isInPlace(call) ? self.masked_fill_(mask, values.reshape({}))
                                   : self.masked_fill(mask, values.reshape({}))};
    }
    for (const Tensor& column : gathered(given).nonzero().unbind(1))
      plain.push_back(wrapWhole(column, meshOf(call)));
  }
  return call.with("indices", plain).run();
}

// A dim can stay split where self, the index and the source all have one size.
void scatter(Rule& r) {
  const Shape shape = r.shape(0), places = r.shape("index");
  const Shape source = r.call().given("src") ? r.shape("src") : places;
  const int64_t dim = r.call().dim("dim", r.dims(0));
  if (!r.require(!shape.empty() && shape.size() == places.size() && shape.size() == source.size())) return;
  Dims dims = r.factors(r.dims(0));
  for (int64_t d = 0; d < r.dims(0); ++d)
    if (d == dim || shape[d] != places[d] || shape[d] != source[d]) dims[d] = {};
  Dims entries = dims;
  if (baseName(r.call().op).starts_with("scatter_add") && places[dim] == source[dim])
    entries[dim] = r.factor(Kind::Sum);
  r.in(0, dims).in("index", entries).in("src", entries).out(dims).addend(0);
}

void indexUpdate(Rule& r) {
  const int64_t dim = r.call().dim("dim", r.dims(0));
  if (!r.require(r.dims(0) > 0)) return;
  const Dims dims = wholeAt(r.factors(r.dims(0)), {dim});
  Dims entries = dims;
  if (baseName(r.call().op).starts_with("index_add") && r.dims("index") == 1)
    entries[dim] = factorsOf(r, "index", Kind::Sum)[0];
  r.in(0, dims).in("source", entries).out(dims).addend(0);
}

// Which indices it fills is all that a rank needs to know.
std::optional<Stack> indexFill(const Call& call) {
  const Tensor self = call.tensor(0), index = call.tensor("index");
  const int64_t dim = call.dim("dim", self.dim());
  if (!splitsDim(self, dim) || self.numel() == 0) return std::nullopt;
  const Tensor chosen =
      at::zeros({self.size(dim)}, self.options().dtype(at::kBool)).index_fill_(0, gathered(index), true);
  const Tensor mask = alongDim(chosen, dim, self.dim()), target = isInPlace(call) ? self : self.clone();
  const IValue& value = call["value"];
  return Stack{value.isTensor() ? target.masked_fill_(mask, value.toTensor())
                                : target.masked_fill_(mask, value.toScalar())};
}

SHARDWRIGHT_RULES(indexing) {
  kernel({"index.Tensor", "_unsafe_index"}, withoutMasks).then(index);
  kernel({"index_put", "_index_put_impl", "_unsafe_index_put"}, withoutMasks).then(indexPut);
  composite({"_unsafe_masked_index", "_unsafe_masked_index_put_accumulate"});
  rule({"scatter", "scatter_add", "scatter_reduce"}, scatter);
  rule({"index_add", "index_copy", "index_reduce"}, indexUpdate);
  kernel({"index_fill"}, indexFill).then(indexUpdate);
}

}  // namespace
}  // namespace shardwright
