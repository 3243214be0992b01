#include "ops/common/picks.h"

#include <ATen/ops/index.h>

#include <numeric>

#include "plugin/comm/recording.h"

namespace shardwright {
namespace {

// A shuffle in shorter runs would cost every later operator more time on the host than one exchange does.
// Rows that are repeated stay even so: those are tokens for several experts, after a sort that is not stable.
constexpr size_t kShortestMeanRun = 4;

Shape joinedLists(const std::vector<Shape>& lists) {
  Shape all;
  for (const Shape& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

// Empty unless the numbers are a permutation.
Shape inverseOf(const Shape& numbers) {
  Shape inverse(numbers.size(), -1);
  for (int64_t k = 0; k < std::ssize(numbers); ++k)
    if (std::exchange(inverse[numbers[k]], k) >= 0) return {};
  return inverse;
}

}  // namespace

Split mixedSplit(int64_t rows, int ranks) {
  std::vector<Run> pattern;
  pattern.reserve(ranks);
  for (int q = 0; q < ranks; ++q) pattern.push_back({std::max<int64_t>(rows / ranks / ranks, 1), q});
  return {rows, pattern};
}

Picks::Picks(LayoutPtr source, int64_t first, int64_t dims, int64_t count)
    : source_(std::move(source)), first_(first), dims_(dims), count_(count), shape_(source_->shape()) {
  shape_.erase(shape_.begin() + first + 1, shape_.begin() + first + dims);
  shape_[first] = count;
  for (int a = 0; a < source_->mesh().rank(); ++a)
    if ((*source_)[a].dim >= first && (*source_)[a].dim < first + dims) axes_.push_back(a);
}

std::optional<Picks> Picks::of(const Tensor& self, int64_t first, const std::vector<Tensor>& indices,
                               bool countsFromEnd) {
  const int64_t dims = std::ssize(indices);
  const auto isVector = [&](const Tensor& index) {
    return index.defined() && index.dim() == 1 && index.sizes() == indices[0].sizes() &&
           (index.dtype() == at::kLong || index.dtype() == at::kInt) &&
           (index.device() == self.device() || (index.is_cpu() && countsFromEnd));
  };
  if (!isSharded(self) || dims == 0 || first + dims > self.dim() || self.numel() == 0 ||
      !std::ranges::all_of(indices, isVector) || valueOf(self).record().weight == Weight::Parameter ||
      !isWorthPicking(self.numel() / product(self.sizes().vec(), first, first + dims)))
    return std::nullopt;
  Picks picks(layoutOf(self), first, dims, indices[0].numel());
  const Mesh& mesh = picks.source_->mesh();
  if (std::ranges::none_of(picks.axes_, [&](int a) { return mesh.axes[a].size > 1; })) return std::nullopt;
  if (isVirtual(mesh) && !isRecording()) {
    for (const Tensor& index : indices) onHost(index);
    return picks;
  }
  if (!canReadValues(mesh)) return std::nullopt;
  for (int64_t d = 0; d < dims; ++d) {
    const int64_t size = self.size(first + d);
    for (int64_t& index : picks.indices_.emplace_back(numbersIn(onHost(indices[d])).vec())) {
      TORCH_CHECK_INDEX(index < size && index >= (countsFromEnd ? -size : 0), "index ", index,
                        " is out of bounds for dimension ", first + d, " with size ", size);
      if (index < 0) index += size;
    }
  }
  return picks;
}

bool Picks::invert() {
  if (dims_ != 1 || shape_ != source_->shape()) return false;
  if (indices_.empty()) return true;
  indices_[0] = inverseOf(indices_[0]);
  return !indices_[0].empty();
}

Picks::Places Picks::homes() const {
  Places places;
  for (const int a : axes_) {
    const Owners owners = ownersIn((*source_)[a].split);
    const Shape& indices = indices_[(*source_)[a].dim - first_];
    std::ranges::transform(indices, places.emplace_back(count_).begin(),
                           [&](int64_t k) { return owners[k]; });
  }
  return places;
}

LayoutPtr Picks::layoutWith(const std::vector<Placement>& onAxes) const {
  Placements placements = source_->placements();
  for (Placement& placement : placements)
    if (placement.isSplit())
      placement = Placement::along(placement.dim - (placement.dim > first_ ? dims_ - 1 : 0), placement.split);
  for (size_t k = 0; k < axes_.size(); ++k) placements[axes_[k]] = onAxes[k];
  return Layout::make(source_->mesh(), shape_, std::move(placements));
}

// With `mixed`, as on a virtual mesh, picks that lie at their experts stay there.
LayoutPtr Picks::evenly(bool mixed) const {
  const Mesh& mesh = source_->mesh();
  Placements all(mesh.rank()), own;
  for (const int a : axes_) all[a] = Placement::along(first_, cut(mesh, a, all, first_, count_));
  for (const int a : axes_) {
    const Split& split = (*source_)[a].split;
    const int ranks = mesh.axes[a].size;
    own.push_back(mixed && split == mixedSplit(split.size(), ranks) &&
                          split != Split::chunk(split.size(), ranks)
                      ? Placement::along(first_, mixedSplit(count_, ranks))
                      : all[a]);
  }
  return layoutWith(own);
}

LayoutPtr Picks::nearest(const Places& homes) const {
  Placements onAxes;
  for (size_t k = 0; k < axes_.size(); ++k) {
    std::vector<Run> runs;
    for (const int owner : homes[k]) append(runs, {1, owner});
    const size_t few = Split::kMaxRunsPerOwner * source_->mesh().axes[axes_[k]].size;
    const size_t many = homes[k].size() / (product(shape_) > source_->numel() ? 1 : kShortestMeanRun);
    if (runs.size() > std::max(few, std::min(many, Split::kMaxRuns))) return evenly(false);
    onAxes.push_back(Placement::along(first_, Split(count_, runs)));
  }
  return layoutWith(onAxes);
}

Picks::Places Picks::placesIn(const Layout& layout) const {
  Places places;
  for (const int a : axes_) places.push_back(ownersIn(layout[a].split));
  return places;
}

Shape Picks::heldAt(const Places& places) const {
  Shape held(count_);
  std::iota(held.begin(), held.end(), 0);
  for (size_t k = 0; k < axes_.size(); ++k) {
    const int me = source_->mesh().axes[axes_[k]].coordinate;
    if (!places[k].empty()) std::erase_if(held, [&](int64_t pick) { return places[k][pick] != me; });
  }
  return held;
}

std::vector<Tensor> Picks::localIndices(const Shape& picks, at::Device device) const {
  std::vector<Tensor> indices;
  for (int64_t d = 0; d < dims_; ++d) {
    const Tensor held = indexTensor(source_->indices(first_ + d), at::kCPU);
    Shape positions(source_->shape()[first_ + d]), own;
    int64_t next = 0;
    for (const int64_t index : numbersIn(held)) positions[index] = next++;
    own.reserve(picks.size());
    for (const int64_t pick : picks) own.push_back(positions[indices_[d][pick]]);
    indices.push_back(onDevice(own, device));
  }
  return indices;
}

// One all-to-all for each axis on which some pick changes its owner. A rank holds its picks in their order.
Tensor Picks::move(Tensor rows, Places from, const Places& to) const {
  for (size_t k = 0; k < axes_.size(); ++k) {
    if (from[k] == to[k]) continue;
    const Axis& axis = source_->mesh().axes[axes_[k]];
    const Owners senders = std::exchange(from[k], {});
    std::vector<Shape> leaving(axis.size), arriving(axis.size);
    int64_t held = 0, coming = 0;
    for (const int64_t pick : heldAt(from)) {
      if (senders[pick] == axis.coordinate) leaving[to[k][pick]].push_back(held++);
      if (to[k][pick] == axis.coordinate) arriving[senders[pick]].push_back(coming++);
    }
    from[k] = to[k];
    const Tensor sorted =
        rows.movedim(first_, 0).index_select(0, onDevice(joinedLists(leaving), rows.device()));
    const int64_t width = product(sorted.sizes().vec(), 1);
    Shape send, receive;
    for (int q = 0; q < axis.size; ++q) {
      send.push_back(width * std::ssize(leaving[q]));
      receive.push_back(width * std::ssize(arriving[q]));
    }
    rows = exchangeFlat(flat(sorted), axis, send, receive, "all_to_all")
               .view(sizesWith(sorted.sizes(), 0, coming))
               .index_select(0, onDevice(inverseOf(joinedLists(arriving)), rows.device()))
               .movedim(0, first_);
  }
  return rows;
}

Tensor Picks::read(const Tensor& self, const LayoutPtr& hint, at::IntArrayRef order) const {
  Placements hinted;
  for (const int a : axes_)
    if (hint && &hint->mesh() == &source_->mesh() && hint->shape() == shape_ && (*hint)[a].dim == first_)
      hinted.push_back(Placement::along(first_, (*hint)[a].split));
  LayoutPtr layout = hinted.size() == axes_.size() ? layoutWith(hinted) : nullptr;
  const Tensor piece = obtain(self, source_);
  if (indices_.empty()) {
    const LayoutPtr start = evenly(true);
    if (!layout) layout = evenly(false);
    return wrap(transfer({piece.new_zeros(start->localShape()), start}, layout), layout, order);
  }
  const Places start = homes();
  if (!layout) layout = nearest(start);
  c10::List<std::optional<Tensor>> indices;
  indices.resize(first_);
  for (const Tensor& index : localIndices(heldAt(start), piece.device())) indices.push_back(index);
  return wrap(move(at::index(piece, indices), start, placesIn(*layout)), layout, order);
}

Picks::Share Picks::shareOf(const Tensor& values) const {
  const LayoutPtr now = pieceOn(values, source_->mesh()).layout;
  Placements onAxes;
  for (const int a : axes_) {
    const Placement& own = (*now)[a];
    onAxes.push_back(own.dim == first_   ? own
                     : own.holder() >= 0 ? Placement::heldBy(own.holder(), first_, count_)
                                         : Placement{});
  }
  const LayoutPtr layout = layoutWith(onAxes)->settled();
  Tensor rows = obtain(values, layout);
  if (indices_.empty()) {
    rows = transfer({rows, layout}, evenly(true)->settled()).narrow(first_, 0, 0);
    return {std::vector(dims_, rows.new_empty({0}, at::kLong)), rows};
  }
  const Places end = homes();
  Places start = placesIn(*layout);
  // Where every rank has all values, each begins with those that it needs.
  const Shape all = heldAt(start);
  for (size_t k = 0; k < axes_.size(); ++k)
    if (onAxes[k].isWhole()) start[k] = end[k];
  if (Shape needed = heldAt(start); needed.size() < all.size()) {
    for (int64_t& pick : needed) pick = std::ranges::lower_bound(all, pick) - all.begin();
    rows = rows.index_select(first_, onDevice(needed, rows.device()));
  }
  return {localIndices(heldAt(end), rows.device()), move(rows, start, end)};
}

}  // namespace shardwright
