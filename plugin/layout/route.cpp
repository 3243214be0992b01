#include "plugin/layout/route.h"

#include <algorithm>

namespace shardwright {

namespace {

// The first dim in which two boxes that hold anything differ, or -1.
int64_t dimThatVaries(const std::vector<Box>& boxes) {
  const Box* first = nullptr;
  for (const Box& box : boxes) {
    if (volume(box) == 0) continue;
    if (first == nullptr) first = &box;
    if (box != *first) return std::ranges::mismatch(box, *first).in1 - box.begin();
  }
  return -1;
}

}  // namespace

// Sweeps along a dim that tells the ranks apart, so that only boxes which meet there are compared.
bool Hop::isSilent() const {
  if (have.empty() || have[0].empty()) return have.size() <= 1;
  int64_t dim = dimThatVaries(have);
  if (dim < 0) dim = std::max<int64_t>(dimThatVaries(need), 0);
  struct Span {
    Range range;
    size_t rank;
    bool needed;
  };
  std::vector<Span> spans;
  for (const bool needed : {false, true}) {
    const std::vector<Box>& boxes = needed ? need : have;
    for (size_t rank = 0; rank < boxes.size(); ++rank) {
      if (volume(boxes[rank]) == 0) continue;
      for (const Range& range : boxes[rank][dim].ranges()) spans.push_back({range, rank, needed});
    }
  }
  std::ranges::sort(spans, {}, [](const Span& span) { return span.range.begin; });
  std::vector<Span> openHave, openNeed;
  for (const Span& span : spans) {
    std::vector<Span>& others = span.needed ? openHave : openNeed;
    std::erase_if(others, [&](const Span& other) { return other.range.end <= span.range.begin; });
    for (const Span& other : others) {
      const size_t p = span.needed ? other.rank : span.rank, q = span.needed ? span.rank : other.rank;
      if (p != q && volume(intersect(have[p], need[q])) > 0) return false;
    }
    (span.needed ? openNeed : openHave).push_back(span);
  }
  return true;
}

Hop hopBetween(const Layout& from, const Layout& to, int axis) {
  const int ranks = from.mesh().axes[axis].size;
  const Box shared = wholeBox(from.with(axis, {})->localShape());
  const auto boxesOf = [&](const Layout& layout) {
    std::vector boxes(ranks, shared);
    if (!layout[axis].isSplit()) return boxes;
    const Split parts = layout.parts(axis);
    for (int q = 0; q < ranks; ++q) boxes[q][layout[axis].dim] = parts.owned(q);
    return boxes;
  };
  return {axis, boxesOf(from), boxesOf(to)};
}

Hop scatteringHop(const Shape& sizes, int64_t dim, const Split& parts, int ranks) {
  const Box whole = wholeBox(sizes);
  Hop hop{0, std::vector(ranks, whole), std::vector(ranks, whole)};
  for (int q = 0; q < ranks; ++q) hop.need[q][dim] = parts.owned(q);
  return hop;
}

std::vector<Hop> route(const Layout& layout, int64_t dim, const Shape& local, const Needs& needs) {
  const Mesh& mesh = layout.mesh();
  const std::vector<int> axes = layout.axesAlong(dim);
  // What the ranks need that agree with `at` on the first `done` axes.
  const auto neededAround = [&](const Coordinates& at, size_t done) {
    std::vector<Range> ranges;
    for (Coordinates other : mesh.around({axes.begin() + static_cast<int64_t>(done), axes.end()})) {
      for (size_t k = 0; k < done; ++k) other[axes[k]] = at[axes[k]];
      const IndexSet needed = needs(other);
      ranges.insert(ranges.end(), needed.ranges().begin(), needed.ranges().end());
    }
    return IndexSet(std::move(ranges));
  };
  // After `done` hops a rank holds as much of that as it owns by the remaining axes.
  const auto owned = [&](IndexSet set, const Coordinates& at, size_t done) {
    for (size_t k = done; k < axes.size(); ++k) set = layout[axes[k]].split.owned(at[axes[k]], set);
    return set;
  };
  const Box box = wholeBox(local);
  std::vector<Hop> hops;
  for (size_t k = 0; k < axes.size(); ++k) {
    Hop& hop = hops.emplace_back(Hop{axes[k]});
    const IndexSet arrived = k == 0 ? IndexSet() : neededAround(mesh.here(), k);
    for (const Coordinates& at : mesh.around({axes[k]})) {
      hop.have.emplace_back(box)[dim] = k == 0 ? layout.indices(dim, at) : owned(arrived, at, k);
      hop.need.emplace_back(box)[dim] = owned(neededAround(at, k + 1), at, k + 1);
    }
  }
  return hops;
}

}  // namespace shardwright
