// The layouts that a tensor passes through when it is read, and that its gradient takes. Dispatch follows
// these with data, and the planner without.
#pragma once

#include "plugin/layout/layout.h"

namespace shardwright {

/// A bit per mesh axis.
using AxisSet = uint8_t;
constexpr AxisSet kAllAxes = 0xFF;

/// Whether reading a view settles the pending sum of all its root. A small view is summed alone.
bool settlesRoot(int64_t viewElements, int64_t rootElements);
/// `now` with the sums paid on the axes where `wanted` is whole.
LayoutPtr settledFor(const Layout& now, const Layout& wanted);
/// The axes that are split in `from` and whole in `to`.
AxisSet gatheredAxes(const Layout& from, const Layout& to);
/// `layout` with its splits on those axes gathered; with `onlyStored`, only its `F` splits.
LayoutPtr gatheredOn(const Layout& layout, AxisSet axes, bool onlyStored = false);

/// What becomes of a gradient that arrives as `now`, for a tensor that lay as `own`. A pending sum is
/// scattered where the tensor was split. A leaf's gradient also takes its splits, and no others.
Placements gradientPlacements(const Layout& now, const Layout& own, bool leaf);

}  // namespace shardwright
