// Drawing which rank holds what.
#pragma once

#include "plugin/layout/layout.h"

namespace shardwright {

/// A grid over two dims, whose cells name their holders. `ranks` lists the mesh's members in row-major order.
/// Its size is bounded whatever the mesh and the shape.
std::string picture(const Layout& layout, const Shape& ranks);

/// Such as "3", "0-7" or "0,8,..,504", for ranks in ascending order.
std::string ranksText(const Shape& ranks);
/// Such as "rank 3" or "ranks 0-7", for ranks in any order.
std::string ranksNamed(Shape ranks);

}  // namespace shardwright
