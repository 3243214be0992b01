// Hashes of the pieces that ranks must hold alike. Only the first comparisons of a series wait for an
// accelerator, and later ones leave its tensors to the backlog.
#pragma once

#include <ATen/core/Tensor.h>

#include "plugin/layout/layout.h"
#include "plugin/training/samples.h"

namespace shardwright {

/// What is compared, and how. Calls with one mesh, `name` and `site` form a series.
struct Likeness {
  const Mesh& mesh;
  std::string name;
  /// A bit for each axis along which the ranks must agree.
  unsigned axes = ~0U;
  /// If not, floating tensors on an accelerator may differ by rounding, as results of its kernels do.
  bool exact = false;
  /// It counts as the first call of its series.
  bool restart = false;
  /// Tells places in the program apart, and is equal on all ranks.
  uint64_t site = 0;
};

/// One rank's side of one comparison. All ranks make them in the same order, and meet by Backlog::meet.
class ReplicaHash {
 public:
  /// Sharded tensors, and those without plain memory, count for nothing.
  ReplicaHash(at::TensorList pieces, const Likeness& likeness, std::string_view remedy = {});

  /// Adds what the other ranks need to this rank's report.
  void appendTo(Shape& report);
  /// Takes all ranks' reports. Returns two ranks that differ, as in "0 and 1", or nothing.
  std::optional<std::string> unlike(const std::vector<Shape>& reports) const;

 private:
  void add(const at::Tensor& sketch);

  const Mesh& mesh_;
  unsigned axes_;
  uint64_t exact_ = 0;
  /// A sum over floating tensors, to which rounding may add up to `slack_`.
  double rough_ = 0;
  int64_t slack_ = 0;
  size_t position_ = 0;
};

/// Raises on all ranks unless they have the same tensors: "`likeness.name` differs between ranks...
/// `remedy`".
void requireAlike(at::TensorList tensors, const Likeness& likeness, std::string_view remedy);

/// A bit for each axis along which several ranks hold the same piece.
unsigned replicatedAxes(const Layout& layout);

}  // namespace shardwright
