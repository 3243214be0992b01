#pragma once

#include "plugin/layout/notation.h"

namespace shardwright {

/// The layout of the tensor that the ranks' pieces form; they may have any length along a split dim.
/// `pieces` has one shape per rank of the mesh, in row-major order. Throws if they form no tensor.
LayoutPtr assemble(const Mesh& mesh, std::string_view placements, const std::vector<Shape>& pieces,
                   std::string_view name);

/// Such as "(dp=1,tp=0)".
std::string rankText(const Mesh& mesh, const Coordinates& at);

}  // namespace shardwright
