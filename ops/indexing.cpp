// Advanced indexing, and writing by index. The dims that the indices do not touch keep their splits.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/index.h>

#include "ops/common/picks.h"
#include "ops/common/plain_targets.h"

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

Shape indexedDimsOf(const std::vector<Tensor>& indices) {
  Shape indexed;
  for (int64_t d = 0; d < std::ssize(indices); ++d)
    if (indices[d].defined()) indexed.push_back(d);
  return indexed;
}

// The dims that the indices form replace the indexed dims if these are adjacent, and otherwise come first.
int64_t firstFormedDim(const Shape& indexed) {
  return indexed.back() - indexed.front() + 1 == std::ssize(indexed) ? indexed.front() : 0;
}

// Whether several indices pick a few rows along a split dim, as a pooling does. Each rank then answers for
// its own rows, which takes no wait.
bool picksFew(const Call& call) {
  const Tensor self = call.tensor(0);
  const std::vector<Tensor> indices = indicesOf(call);
  const Shape indexed = indexedDimsOf(indices);
  if (indexed.size() < 2 || std::ssize(indices) > self.dim() || self.numel() == 0 ||
      !self.is_floating_point() ||
      std::ranges::none_of(indexed, [&](int64_t d) { return splitsDim(self, d); }))
    return false;
  Shape formed;
  int64_t rows = 1;
  for (const int64_t d : indexed) {
    if (indices[d].dtype() != at::kLong || !at::are_expandable(formed, indices[d].sizes())) return false;
    formed = at::infer_size(formed, indices[d].sizes());
    rows *= self.size(d);
  }
  return product(formed) > 0 && isFewOf(product(formed), rows);
}

// The call on positions in this rank's piece, and a mask like the picks that tells which of them it has.
std::pair<Call, Tensor> onOwnRows(const Local& local, const Dims& own) {
  const std::vector<Tensor> indices = indicesOf(local);
  const Shape indexed = indexedDimsOf(indices);
  const Tensor self = local.tensor(0);
  Indices positions;
  positions.resize(indices.size());
  Tensor found = self.new_ones({}, at::kBool);
  for (const int64_t d : indexed) {
    const Tensor index = indices[d].is_cpu() ? streams::upload(indices[d], self.device()) : indices[d];
    const int64_t size = local.rule.allFactors()[own[d].factor].size;
    checkIndices(index.clamp(-size, size - 1).eq(index).all(),
                 text("an index is out of bounds for dimension ", d, " with size ", size));
    const Lookup lookup = lookUp(index.remainder(size), local.indices(own[d], local.mesh.here()));
    positions.set(d, lookup.positions);
    found = found.logical_and(lookup.found);
  }
  for (int64_t d = firstFormedDim(indexed) + std::ssize(indexed); d < self.dim(); ++d)
    found = found.unsqueeze(-1);
  return {local.with("indices", positions), found};
}

// The dims of self[indices]. With `masks`, the indexed dims may be split too.
Dims indexedDims(Rule& r, Kind kind, bool masks, Dims* own) {
  const std::vector<Tensor> indices = indicesOf(r.call());
  const Shape indexed = indexedDimsOf(indices);
  if (!r.require(!indexed.empty() && std::ssize(indices) <= r.dims(0) &&
                 std::ranges::none_of(indices, isMask)))
    return {};
  int64_t count = 0;
  *own = r.factors(r.dims(0));
  for (const int64_t d : indexed) {
    count = std::max(count, indices[d].dim());
    masks ? r.setKind((*own)[d], Kind::Masked) : static_cast<void>((*own)[d] = {});
  }
  const Dims formed = r.factors(count, kind);
  r.in(0, *own).broadcast("indices", formed);
  Dims result = pick(*own, otherDims(indexed, r.dims(0)));
  result.insert(result.begin() + firstFormedDim(indexed), formed.begin(), formed.end());
  return result;
}

void index(Rule& r) {
  Dims own;
  r.out(indexedDims(r, Kind::Free, picksFew(r.call()), &own)).linear(0);
  r.onPieces = [own](const Local& local) {
    const auto [call, found] = onOwnRows(local, own);
    return Stack{call.result().masked_fill_(found.logical_not(), 0)};
  };
}

void indexPut(Rule& r) {
  Dims own;
  const bool adds = r.call().flag("accumulate");
  const Dims written = indexedDims(r, adds ? Kind::Sum : Kind::Free, adds && picksFew(r.call()), &own);
  // Values may have extra leading dims of size 1.
  r.broadcast("values", Dims(std::max<int64_t>(r.dims("values") - std::ssize(written), 0)) + written);
  // No made-up index may stand in for an empty piece, since one value may serve all indices.
  r.out(own).addend(0).runsOnEmpty = adds;
  r.onPieces = [own](const Local& local) {
    const Tensor self = local.tensor(0);
    if (self.numel() == 0) return Stack{isInPlace(local) ? self : self.clone()};
    const auto [call, found] = onOwnRows(local, own);
    return call.with("values", at::where(found, call.tensor("values"), 0)).run();
  };
}

// Whether a write in place may meet its own values, or one element twice.
bool overlaps(const Call& call, const Tensor& values) {
  const Tensor self = call.tensor(0);
  return isInPlace(call) && (!self.is_non_overlapping_and_dense() ||
                             (isSharded(values) && &valueOf(self).root() == &valueOf(values).root()));
}

// Runs a writing operator on this rank's piece, with the share of the picks that falls to it.
Stack writePicks(const Call& local, at::IntArrayRef order = {}) {
  const Tensor self = local.tensor(0), result = local.with(0, pieceOf(self)).result();
  if (!isInPlace(local)) return {wrap(result, layoutOf(self), order)};
  valueOf(self).written();
  return {self};
}

// Values that other axes split by pick are better added up as a pending sum.
bool canWritePicks(const Call& call, const Tensor& values, int64_t first, int64_t dims) {
  const Tensor self = call.tensor(0);
  if (!isSharded(self) || layoutOf(self)->hasPending() || values.dtype() != self.dtype() ||
      values.device() != self.device() || values.dim() != self.dim() - dims + 1 || overlaps(call, values))
    return false;
  const LayoutPtr target = layoutOf(self), given = pieceOn(values, target->mesh()).layout;
  return std::ranges::none_of(given->axesAlong(first), [&](int a) { return (*target)[a].isWhole(); });
}

Shape orderOfPicks(const Tensor& self, int64_t first, const std::vector<Tensor>& indices) {
  if (self.is_contiguous()) return {};
  const c10::impl::ExcludeDispatchKeyGuard unseenByModes(c10::python_ks);
  Indices ghosts;
  ghosts.resize(first);
  for (const Tensor& index : indices)
    ghosts.push_back(at::empty(index.sizes(), at::device(at::kMeta).dtype(at::kLong)));
  return at::index(at::empty_strided(self.sizes(), self.strides(), at::kMeta), ghosts).strides().vec();
}

// Several indices mostly pick a few rows. That is not worth a wait, unless masks have taken one already.
std::optional<Stack> wherePicksLie(const Call& given, bool hasWaited) {
  std::vector<Tensor> indices = indicesOf(given);
  const int64_t first = std::ranges::find_if(indices, &Tensor::defined) - indices.begin();
  indices.erase(indices.begin(), indices.begin() + first);
  while (!indices.empty() && !indices.back().defined()) indices.pop_back();
  const Tensor values = given.tensor("values");
  const Call call = values.defined() && indices.size() == 1 && values.dim() == given.tensor(0).dim()
                        ? withShardedTarget(given, first, indices[0], values)
                        : given;
  const Tensor self = call.tensor(0);
  if ((indices.size() > 1 && !hasWaited && !self.is_cpu()) ||
      (values.defined() && !canWritePicks(call, values, first, std::ssize(indices))))
    return std::nullopt;
  const std::optional<Picks> picks = Picks::of(self, first, indices, true);
  if (!picks || (values.defined() && values.sizes() != at::IntArrayRef(picks->shape()))) return std::nullopt;
  rememberLayout(values.defined() ? values : self);
  if (!values.defined()) return Stack{picks->read(self, gradientHint(1), orderOfPicks(self, first, indices))};
  const Picks::Share share = picks->shareOf(values);
  Indices own;
  own.resize(first);
  for (const Tensor& index : share.indices) own.push_back(index);
  return writePicks(call.with("indices", own).with("values", share.values), self.strides());
}

std::optional<Stack> addWherePicksLie(const Call& given) {
  // The gradient of index_select comes here too, and its forward has not waited.
  if (isDifferentiating()) return std::nullopt;
  const Tensor source = given.tensor("source");
  const int64_t dim = given.dim("dim", given.tensor(0).dim());
  const Call call = withShardedTarget(given, dim, given.tensor("index"), source);
  const Tensor self = call.tensor(0);
  if (!canWritePicks(call, source, dim, 1)) return std::nullopt;
  // A rank without picks would not refuse a factor that the dtype cannot hold.
  if (!at::canCast(call["alpha"].toScalar().type(), self.scalar_type())) return std::nullopt;
  const std::optional<Picks> picks = Picks::of(self, dim, {call.tensor("index")}, false);
  if (!picks || source.sizes() != at::IntArrayRef(picks->shape())) return std::nullopt;
  rememberLayout(source);
  const Picks::Share share = picks->shareOf(source);
  return writePicks(call.with("index", share.indices[0]).with("source", share.values));
}

// Copying by a permutation, which undoes a sort, is picking by its inverse.
std::optional<Stack> unsort(const Call& call) {
  const Tensor self = call.tensor(0), source = call.tensor("source"), index = call.tensor("index");
  const int64_t dim = call.dim("dim", self.dim());
  if (isInPlace(call)) withShardedTarget(call, dim, index, source);
  if (self.dim() == 0 || self.sizes() != source.sizes() || self.dtype() != source.dtype() ||
      self.device() != source.device() || index.dtype() != at::kLong || index.numel() != self.size(dim) ||
      !isSharded(self) || overlaps(call, source))
    return std::nullopt;
  std::optional<Picks> picks = Picks::of(source, dim, {index}, false);
  if (!picks || !picks->invert()) return std::nullopt;
  rememberLayout(source);
  const Tensor result = picks->read(source, nullptr, isInPlace(call) ? self.strides() : at::IntArrayRef());
  if (!isInPlace(call)) return Stack{result};
  store(self, valueOf(result).piece());
  return Stack{self};
}

// How many elements a mask picks decides the result's shape, so every rank needs the mask, but not the data.
std::optional<Stack> withoutMasks(const Call& call) {
  const std::vector<Tensor> indices = indicesOf(call);
  if (!call.given("values") && picksFew(call)) rememberLayout(call.tensor(0));
  if (std::ranges::none_of(indices, isMask)) return wherePicksLie(call, false);
  const Tensor self = call.tensor(0), values = call.tensor("values");
  const bool fills = values.defined() && values.dtype() == self.dtype() && !call.flag("accumulate") &&
                     std::ranges::count_if(indices, &Tensor::defined) == 1;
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
    const bool fitsRow = fills && isSharded(self) && !overlaps(call, values) &&
                         values.device() == self.device() &&
                         at::is_expandable_to(values.sizes(), self.sizes().slice(at + given.dim()));
    if (fitsRow || (fills && values.numel() == 1)) {
      Tensor mask = given.to(self.device(), at::kBool);
      while (static_cast<int64_t>(at) + mask.dim() < self.dim()) mask = mask.unsqueeze(-1);
      if (values.numel() != 1)
        return Stack{(isInPlace(call) ? self : self.clone()).copy_(at::where(mask, values, self))};
      return Stack{isInPlace(call) ? self.masked_fill_(mask, values.reshape({}))
                                   : self.masked_fill(mask, values.reshape({}))};
    }
    for (const Tensor& column : gathered(given).nonzero().unbind(1))
      plain.push_back(wrapWhole(column, meshOf(call)));
  }
  const Call unmasked = call.with("indices", plain);
  if (std::optional<Stack> results = wherePicksLie(unmasked, true)) return results;
  return unmasked.run();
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
  // Of a few entries each rank writes its own, as when tokens are ruled out of a split vocabulary.
  const std::string name = baseName(r.call().op);
  if ((name == "scatter" || name == "scatter_") && product(places) > 0 && isFewOf(places[dim], shape[dim])) {
    dims[dim] = r.factor(Kind::Masked);
    r.onPieces = [dim, own = dims[dim], size = shape[dim]](const Local& local) {
      const Tensor self = local.tensor(0), index = local.tensor("index");
      checkIndices(index.clamp(0, size - 1).eq(index).all(),
                   text("an index is out of bounds for dimension ", dim, " with size ", size));
      const Lookup lookup = lookUp(index, local.indices(own, local.mesh.here()));
      // The others go to an extra place, which is then dropped.
      const Tensor longer = at::cat({self, self.new_zeros(sizesWith(self.sizes(), dim, 1))}, dim);
      const Tensor places = lookup.positions.masked_fill(lookup.found.logical_not(), self.size(dim));
      const Tensor result =
          local.with(0, longer).with("index", places).result().narrow(dim, 0, self.size(dim));
      return Stack{isInPlace(local) ? self.copy_(result) : result};
    };
  }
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
  rule({"index_reduce"}, indexUpdate);
  kernel({"index_add"}, addWherePicksLie).then(indexUpdate);
  kernel({"index_copy"}, unsort).then(indexUpdate);
  kernel({"index_fill"}, indexFill).then(indexUpdate);
}

}  // namespace
}  // namespace shardwright
