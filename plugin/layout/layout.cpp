#include "plugin/layout/layout.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <numeric>
#include <unordered_map>

#include "plugin/layout/error.h"

namespace shardwright {
namespace {

struct Interned {
  std::mutex mutex;
  std::unordered_multimap<size_t, std::pair<const Layout*, std::weak_ptr<const Layout>>> layouts;
};

// Never destroyed: tensors may outlive main().
Interned& interned() {
  static auto* const table = new Interned;
  return *table;
}

size_t hashOf(const Mesh& mesh, const Shape& shape, const Placements& placements) {
  size_t hash = std::hash<const Mesh*>()(&mesh);
  const auto mix = [&](int64_t value) {
    hash = (hash ^ static_cast<size_t>(value)) * 0x9E3779B97F4A7C15U + 1;
  };
  for (const int64_t size : shape) mix(size);
  for (const Placement& placement : placements) {
    mix(static_cast<int>(placement.kind) + 4 * placement.dim);
    if (placement.isSplit()) mix(static_cast<int64_t>(placement.split.hash()));
  }
  return hash;
}

std::vector<int> axesOf(const Placements& placements, int64_t dim) {
  std::vector<int> axes;
  for (size_t a = 0; a < placements.size(); ++a)
    if (placements[a].dim == dim) axes.push_back(static_cast<int>(a));
  return axes;
}

}  // namespace

// The coarsest split goes first. A finer one has ranges all over the dim, and is asked only about the rest.
IndexSet heldIndices(const Placements& placements, int64_t dim, int64_t size, const Coordinates& at) {
  std::array<std::pair<int64_t, size_t>, Mesh::kMaxAxes> order{};
  size_t count = 0;
  for (size_t a = 0; a < placements.size(); ++a) {
    const Split& split = placements[a].split;
    if (placements[a].dim != dim) continue;
    if (split.size() == 0) return {};
    order.at(count++) = {ceilDiv(split.size(), split.period()) * std::ssize(split.pattern()), a};
  }
  const std::span axes(order.data(), count);
  std::ranges::sort(axes);
  IndexSet set(Range{0, size});
  for (const auto& [_, a] : axes) set = placements[a].split.owned(at[a], set);
  return set;
}

int64_t product(const Shape& shape, size_t begin, size_t end) {
  int64_t result = 1;
  for (size_t d = begin; d < std::min(end, shape.size()); ++d) result *= shape[d];
  return result;
}

Shape span(int64_t begin, int64_t end) {
  Shape numbers;
  for (int64_t k = begin; k < end; ++k) numbers.push_back(k);
  return numbers;
}

Layout::Layout(const Mesh& mesh, Shape shape, Placements placements)
    : mesh_(&mesh),
      shape_(std::move(shape)),
      localShape_(shape_),
      placements_(std::move(placements)),
      numel_(product(shape_)) {
  for (int a = 0; a < mesh.rank(); ++a) {
    const Placement& placement = placements_[a];
    hasPending_ |= placement.isPending();
    if (!placement.isSplit()) continue;
    hasSplit_ = true;
    const bool alone = std::ranges::count(placements_, placement.dim, &Placement::dim) == 1;
    localShape_[placement.dim] =
        alone ? placement.split.count(mesh.axes[a].coordinate) : indices(placement.dim).size();
  }
}

LayoutPtr Layout::make(const Mesh& mesh, Shape shape, Placements placements) {
  const size_t hash = hashOf(mesh, shape, placements);
  Interned& table = interned();
  const std::lock_guard lock(table.mutex);
  for (auto [entry, end] = table.layouts.equal_range(hash); entry != end; ++entry) {
    const Layout& known = *entry->second.first;
    if (known.mesh_ != &mesh || known.shape_ != shape || known.placements_ != placements) continue;
    if (LayoutPtr alive = entry->second.second.lock()) return alive;
  }
  LayoutPtr layout(new Layout(mesh, std::move(shape), std::move(placements)), [hash](const Layout* dead) {
    Interned& home = interned();
    {
      const std::lock_guard guard(home.mutex);
      auto entry = home.layouts.equal_range(hash).first;
      while (entry->second.first != dead) ++entry;
      home.layouts.erase(entry);
    }
    delete dead;
  });
  table.layouts.emplace(hash, std::pair{layout.get(), std::weak_ptr(layout)});
  return layout;
}

// Every result of an operator on replicas asks for one, so the latest are kept at hand.
LayoutPtr Layout::whole(const Mesh& mesh, std::span<const int64_t> shape) {
  constexpr int kBits = 8;
  thread_local std::vector<LayoutPtr> latest(1 << kBits);
  uint64_t hash = 0;
  for (const int64_t size : shape) hash = (hash + static_cast<uint64_t>(size) + 1) * 0x9E3779B97F4A7C15U;
  LayoutPtr& kept = latest[hash >> (64 - kBits)];
  if (!kept || kept->mesh_ != &mesh || !std::ranges::equal(kept->shape_, shape))
    kept = make(mesh, Shape(shape.begin(), shape.end()), Placements(mesh.axes.size()));
  return kept;
}

std::vector<int> Layout::axesAlong(int64_t dim) const { return axesOf(placements_, dim); }

bool Layout::splits(int64_t dim) const { return std::ranges::count(placements_, dim, &Placement::dim) > 0; }

IndexSet Layout::indices(int64_t dim, const Coordinates& at) const {
  return heldIndices(placements_, dim, shape_[dim], at);
}

Box Layout::box(const Coordinates& at) const {
  Box result;
  for (int d = 0; d < dims(); ++d) result.push_back(indices(d, at));
  return result;
}

Split Layout::parts(int axis) const {
  const Placement& own = placements_[axis];
  if (axesAlong(own.dim).size() == 1) return own.split;
  Placements others = placements_;
  others[axis] = {};
  const IndexSet held = heldIndices(others, own.dim, shape_[own.dim], mesh_->here());
  std::vector<Run> runs;
  for (const Range& range : held.ranges()) std::ranges::copy(own.split.runs(range), std::back_inserter(runs));
  return {held.size(), runs};
}

bool Layout::isContiguousAlong(int64_t dim) const {
  return std::ranges::all_of(mesh_->around(axesAlong(dim)),
                             [&](const Coordinates& at) { return indices(dim, at).ranges().size() <= 1; });
}

LayoutPtr Layout::with(int axis, Placement placement) const {
  Placements changed = placements_;
  changed[axis] = std::move(placement);
  return make(*mesh_, shape_, std::move(changed));
}

LayoutPtr Layout::settled() const {
  Placements changed = placements_;
  std::ranges::replace(changed, Placement::pending(), Placement{});
  return make(*mesh_, shape_, std::move(changed));
}

LayoutPtr Layout::wholeAlong(int64_t dim) const {
  Placements changed = placements_;
  for (const int a : axesAlong(dim)) changed[a] = {};
  return make(*mesh_, shape_, std::move(changed));
}

LayoutPtr Layout::chunkedAlong(int64_t dim) const {
  Placements changed = wholeAlong(dim)->placements_;
  for (const int a : axesAlong(dim))
    changed[a] = Placement::along(dim, cut(*mesh_, a, changed, dim, shape_[dim]));
  return make(*mesh_, shape_, std::move(changed));
}

LayoutPtr Layout::resized(int64_t dim, int64_t size, const std::function<Split(const Split&)>& change) const {
  Shape shape = shape_;
  shape[dim] = size;
  Placements changed = placements_;
  for (const int a : axesAlong(dim)) changed[a].split = change(changed[a].split);
  return make(*mesh_, std::move(shape), std::move(changed));
}

LayoutPtr Layout::remapped(Shape shape, const std::vector<int64_t>& where) const {
  Placements changed = placements_;
  for (Placement& placement : changed)
    if (placement.isSplit()) placement.dim = static_cast<int>(where[placement.dim]);
  return make(*mesh_, std::move(shape), std::move(changed));
}

Split cut(const Mesh& mesh, int axis, const Placements& earlier, int64_t dim, int64_t size,
          const std::vector<int64_t>& ratios) {
  const int parts = mesh.axes[axis].size;
  const bool zigzag = ratios == kZigzag;
  const int64_t units = zigzag ? 1 : std::reduce(ratios.begin(), ratios.end());
  if (ratios.size() == 1 && axesOf(earlier, dim).empty()) return Split::chunk(size, parts);
  std::vector<std::pair<int64_t, Run>> placed;
  for (const Coordinates& at : mesh.around(axesOf(earlier, dim))) {
    const IndexSet piece = heldIndices(earlier, dim, size, at);
    if (piece.size() % units != 0)
      refuse("axis '", mesh.axes[axis].name, "' cannot cut ", piece.size(), " indices of dim ", dim,
             " into groups that total ", units, " equal parts. Choose groups that divide the size.");
    std::vector<Split> groups;
    if (zigzag) {
      groups = {Split::chunk(ceilDiv(piece.size(), 2), parts),
                Split::chunk(piece.size() / 2, parts).flipped()};
    } else {
      for (const int64_t ratio : ratios) groups.push_back(Split::chunk(piece.size() / units * ratio, parts));
    }
    const Split inner = Split::concatenate(groups);
    int64_t position = 0;
    for (const Range& range : piece.ranges()) {
      int64_t begin = range.begin;
      for (const Run& run : inner.runs({position, position + range.size()})) {
        placed.emplace_back(begin, run);
        begin += run.length;
      }
      position += range.size();
    }
  }
  std::ranges::sort(placed, {}, &std::pair<int64_t, Run>::first);
  std::vector<Run> runs;
  runs.reserve(placed.size());
  for (const auto& [_, run] : placed) runs.push_back(run);
  return {size, runs};
}

}  // namespace shardwright
