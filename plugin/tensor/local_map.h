// The two halves of sw.local_map: to the pieces before a kernel, and back after it.
#pragma once

#include "plugin/tensor/api.h"

namespace shardwright {

struct MappedInputs {
  std::vector<Tensor> pieces;
  /// The axes on which the ranks do different parts of the work, because an input is split or pending there.
  std::vector<int64_t> dividedAxes;
};

/// Along a divided axis, the gradient of a whole input is a pending sum.
MappedInputs enterLocal(at::TensorList tensors, const Mesh& mesh, const std::vector<std::string>& placements);
/// Along a divided axis, one rank alone gets the gradient of a whole output, so that it is counted once.
Tensor leaveLocal(const Tensor& piece, const Mesh& mesh, const std::string& placements,
                  at::IntArrayRef dividedAxes);

}  // namespace shardwright
