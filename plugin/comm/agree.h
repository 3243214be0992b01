// Sharing a few numbers among the hosts of a mesh. No accelerator takes part, so none is waited for.
#pragma once

#include <ATen/core/Tensor.h>

#include "plugin/layout/layout.h"

namespace shardwright {

/// Every rank's numbers, in the mesh's row-major order. All ranks pass equally many.
std::vector<Shape> fromAllRanks(const Shape& numbers, const Mesh& mesh);
/// The same for flat host tensors of any lengths. They may be too long for the store, so where the group
/// carries no host tensors, they go by its accelerator after all.
std::vector<at::Tensor> fromAllRanks(const at::Tensor& bytes, const Axis& axis);
/// Whether all ranks pass the same number.
bool ranksAgree(size_t digest, const Mesh& mesh);
/// The values that the mesh's first rank has in a small host tensor.
at::Tensor fromFirstHost(const at::Tensor& tensor, const Mesh& mesh);

/// A hash of a plain tensor's elements, in row-major order. It waits for the tensor's device.
int64_t checksum(const at::Tensor& tensor);

}  // namespace shardwright
