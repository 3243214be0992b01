#pragma once

#include <ATen/core/Generator.h>

#include "plugin/layout/mesh.h"

namespace shardwright {

/// While one exists, every rank of the mesh draws the numbers that its first rank draws. Afterwards a rank
/// whose generator differed has its own state back. Creating one is a collective of 8 bytes a rank, followed
/// by a broadcast only if the generators differ.
class SharedRandom {
 public:
  /// Without `generator`, the default ones of the CPU and of the mesh's device. Without `compare`, the caller
  /// has just compared those.
  explicit SharedRandom(const Mesh& mesh, const std::optional<at::Generator>& generator = {},
                        bool compare = true);
  ~SharedRandom();
  SharedRandom(const SharedRandom&) = delete;
  SharedRandom& operator=(const SharedRandom&) = delete;

  /// For a caller that compares the default generators itself: their hash, and what it has found.
  static uint64_t digest(const Mesh& mesh);
  static void noteSeeds(const Mesh& mesh, bool apart);

  /// Whether any exists, as one does during each call of a model.
  static bool isOpen();
  /// Whether the ranks' generators differed when last compared, and no scope is open now.
  static bool isNeeded(const Mesh& mesh);

 private:
  /// The generators that were given the first rank's state, each with its own.
  std::vector<std::pair<at::Generator, at::Tensor>> replaced_;
};

}  // namespace shardwright
