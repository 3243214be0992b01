// Transfer plans: what each rank of an axis has, and what it needs.
#pragma once

#include "plugin/layout/layout.h"

namespace shardwright {

/// One exchange among the ranks along `axis`. Rank p sends rank q the intersection of have[p] and need[q].
struct Hop {
  int axis = 0;
  std::vector<Box> have, need;

  /// Sends everything back to where it came from: the gradient of this hop, if arrivals are summed.
  Hop reversed() const { return {axis, need, have}; }
  /// Whether no rank of the axis sends anything to another.
  bool isSilent() const;
};

/// The exchange between two layouts that differ only on `axis`. Its indices count within the piece that this
/// rank would hold were the tensor whole on that axis.
Hop hopBetween(const Layout& from, const Layout& to, int axis);

/// From a whole of these sizes, which every rank has, to each rank's part of `dim`. Its axis is 0.
Hop scatteringHop(const Shape& sizes, int64_t dim, const Split& parts, int ranks);

/// The indices of a dim that the rank at the given coordinates needs.
using Needs = std::function<IndexSet(const Coordinates&)>;

/// The hops that bring each rank the indices of `dim` that it needs, one per axis that splits the dim.
/// `local` gives the piece's sizes in the other dims, on which the ranks involved agree.
std::vector<Hop> route(const Layout& layout, int64_t dim, const Shape& local, const Needs& needs);

}  // namespace shardwright
