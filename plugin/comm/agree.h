// Comparing a few numbers across the ranks of a mesh.
#pragma once

#include <ATen/core/Tensor.h>

#include "plugin/layout/layout.h"

namespace shardwright {

/// Every rank's numbers, in the mesh's row-major order. All ranks pass equally many.
std::vector<Shape> fromAllRanks(const Shape& numbers, const Mesh& mesh);

/// A hash of a plain tensor's elements, in row-major order.
int64_t checksum(const at::Tensor& tensor);

}  // namespace shardwright
