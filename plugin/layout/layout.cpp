#include "plugin/layout/layout.h"

#include <algorithm>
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

size_t hashOf(const Shape& shape, const Placements& placements) {
  size_t hash = 0;
  const auto mix = [&](int64_t value) {
    hash = (hash ^ static_cast<size_t>(value)) * 0x9E3779B97F4A7C15U + 1;
  };
  for (const int64_t size : shape) mix(size);
  for (const Placement& placement : placements) {
    mix(static_cast<int>(placement.kind) + 4 * placement.dim);
    for (const Run& run : placement.split.pattern()) mix(run.length);
  }
  return hash;
}

std::vector<int> axesOf(const Placements& placements, int64_t dim) {
  std::vector<int> axes;
  for (size_t a = 0; a < placements.size(); ++a)
    if (placements[a].dim == dim) axes.push_back(static_cast<int>(a));
  return axes;
}

IndexSet held(const Placements& placements, int64_t dim, int64_t size, const Coordinates& at) {
  IndexSet set(Range{0, size});
  for (size_t a = 0; a < placements.size(); ++a)
    if (placements[a].dim == dim) set = set & placements[a].split.owned(at[a]);
  return set;
}

}  // namespace

int64_t product(const Shape& shape, size_t begin, size_t end) {
  int64_t result = 1;
  for (size_t d = begin; d < std::min(end, shape.size()); ++d) result *= shape[d];
  return result;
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
  const size_t hash = hashOf(shape, placements);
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

LayoutPtr Layout::whole(const Mesh& mesh, Shape shape) {
  return make(mesh, std::move(shape), Placements(mesh.axes.size()));
}

std::vector<int> Layout::axesAlong(int64_t dim) const { return axesOf(placements_, dim); }

bool Layout::splits(int64_t dim) const { return std::ranges::count(placements_, dim, &Placement::dim) > 0; }

IndexSet Layout::indices(int64_t dim, const Coordinates& at) const {
  return held(placements_, dim, shape_[dim], at);
}

Box Layout::box(const Coordinates& at) const {
  Box result;
  for (int d = 0; d < dims(); ++d) result.push_back(indices(d, at));
  return result;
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
  const int64_t units = std::reduce(ratios.begin(), ratios.end());
  std::vector<std::pair<int64_t, Run>> placed;
  for (const Coordinates& at : mesh.around(axesOf(earlier, dim))) {
    const IndexSet piece = held(earlier, dim, size, at);
    if (piece.size() % units != 0)
      refuse("axis '", mesh.axes[axis].name, "' cannot cut ", piece.size(), " indices of dim ", dim,
             " into groups that total ", units, " equal parts. Choose groups that divide the size.");
    std::vector<Split> groups;
    groups.reserve(ratios.size());
    for (const int64_t ratio : ratios) groups.push_back(Split::chunk(piece.size() / units * ratio, parts));
    const Split inner = Split::concatenate(groups);
    for (int owner = 0; owner < parts; ++owner) {
      const IndexSet owned = piece.at(inner.owned(owner));
      for (const Range& range : owned.ranges()) placed.emplace_back(range.begin, Run{range.size(), owner});
    }
  }
  std::ranges::sort(placed, {}, &std::pair<int64_t, Run>::first);
  std::vector<Run> runs;
  runs.reserve(placed.size());
  for (const auto& [_, run] : placed) runs.push_back(run);
  return {size, runs};
}

}  // namespace shardwright
