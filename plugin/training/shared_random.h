#pragma once

#include <ATen/core/Generator.h>

#include "plugin/layout/mesh.h"

namespace shardwright {

/// While one exists, every rank of the mesh draws the numbers that its first rank draws. Afterwards a rank
/// whose generator differed has its own state back. Creating one is a collective of 8 bytes a rank, followed
/// by a broadcast only if the generators differ.
class SharedRandom {
 public:
  /// Without `generator`, the default ones of the CPU and of the mesh's device. Without `compare` it moves
  /// nothing and only watches.
  explicit SharedRandom(const Mesh& mesh, const std::optional<at::Generator>& generator = {},
                        bool compare = true);
  ~SharedRandom();
  SharedRandom(const SharedRandom&) = delete;
  SharedRandom& operator=(const SharedRandom&) = delete;

  /// Whether any number has been drawn since the start.
  bool drew() const;

  /// Whether the ranks' generators differed when last compared, and no scope is open now.
  static bool isNeeded(const Mesh& mesh);

 private:
  struct Stream {
    at::Generator generator;
    at::Tensor own, start;
  };
  std::vector<Stream> streams_;
  bool compared_;
};

}  // namespace shardwright
