#pragma once

#include "plugin/layout/layout.h"

namespace shardwright {

struct Reshape {
  /// The layout that the input must take first: its own, wherever its splits survive.
  LayoutPtr input;
  LayoutPtr output;
};

/// Layouts under which reshaping each piece gives the pieces of the reshaped tensor.
Reshape planReshape(const LayoutPtr& layout, const Shape& shape);

}  // namespace shardwright
