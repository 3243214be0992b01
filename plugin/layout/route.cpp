#include "plugin/layout/route.h"

#include <algorithm>

namespace shardwright {

bool Hop::isSilent() const {
  for (size_t p = 0; p < have.size(); ++p)
    for (size_t q = 0; q < need.size(); ++q)
      if (p != q && volume(intersect(have[p], need[q])) > 0) return false;
  return true;
}

Hop hopBetween(const Layout& from, const Layout& to, int axis) {
  Hop hop{axis};
  for (const Coordinates& at : from.mesh().around({axis})) {
    hop.have.push_back(from.box(at));
    hop.need.push_back(to.box(at));
  }
  return hop;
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
  // After `done` hops a rank holds what it still owns by the remaining axes, for all the ranks that
  // differ from it only on those axes.
  const auto holds = [&](const Coordinates& at, size_t done) {
    if (done == 0) return layout.indices(dim, at);
    const std::vector<int> remaining(axes.begin() + static_cast<int64_t>(done), axes.end());
    IndexSet set;
    for (Coordinates other : mesh.around(remaining)) {
      for (size_t k = 0; k < done; ++k) other[axes[k]] = at[axes[k]];
      set = set | needs(other);
    }
    for (const int a : remaining) set = set & layout[a].split.owned(at[a]);
    return set;
  };
  const Box box = wholeBox(local);
  std::vector<Hop> hops;
  for (size_t k = 0; k < axes.size(); ++k) {
    Hop& hop = hops.emplace_back(Hop{axes[k]});
    for (const Coordinates& at : mesh.around({axes[k]})) {
      hop.have.emplace_back(box)[dim] = holds(at, k);
      hop.need.emplace_back(box)[dim] = holds(at, k + 1);
    }
  }
  return hops;
}

}  // namespace shardwright
