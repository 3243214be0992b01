// Building sharded tensors from what each rank brings, with the checks that need all ranks. Collectives.
#pragma once

#include "plugin/tensor/api.h"

namespace shardwright {

struct JoinOptions {
  /// What errors call the tensor.
  std::string name = "the tensor";
  /// Pieces are padded at the end with this value, to the longest size in each dim that is not split.
  std::optional<at::Scalar> pad;
  /// Whether ranks along an `R` axis must hold equal values.
  bool compare = true;
  /// This is the first call of a model, so the comparison is not put off; see replica_hashes.h.
  bool first = false;
  /// The padding of dim 1 goes before the values, as that of a decoder's prompts must.
  bool padsFront = false;
};

/// The piece, padded if need be, and the layout of the tensor that the ranks' pieces form.
Piece join(const Tensor& piece, const Mesh& mesh, const std::string& placements, const JoinOptions& options);

/// The position of the first text that differs between ranks, or -1.
int64_t firstDifference(const std::vector<std::string>& texts, const Mesh& mesh);
/// The dtype, shape and a hash of the values of a plain tensor.
std::string fingerprint(const Tensor& tensor);

/// Sends `counts[q]` consecutive rows to rank q of the axis, and returns the rows that arrive, in rank order,
/// with their counts. Differentiable.
std::pair<Tensor, Shape> allToAll(const Tensor& rows, const Axis& axis, const Shape& counts);

}  // namespace shardwright
