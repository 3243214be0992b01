#pragma once

#include "plugin/rules/registry.h"

namespace shardwright {

/// What dispatch needs to know of an operator, worked out once from its schema, tags and entry.
struct Traits {
  c10::OperatorHandle op;
  /// Never reused, so it can stand for the operator and its rule in cache keys.
  int64_t id = 0;
  /// Lives as long as the process.
  const char* name = "";
  /// A hash of the name, which is the same in every process.
  uint64_t digest = 0;
  const Entry* entry = nullptr;

  /// Per argument.
  std::vector<bool> written;
  /// Per result: the argument that it hands back, or -1.
  std::vector<int> returned;
  bool writes = false, hasOut = false, seeded = false;
  /// It writes to lists of tensors, and leaves their versions to its kernel.
  bool countsOwnVersions = false;
  /// The result aliases the first argument.
  bool isView = false;
  /// For an out= or in-place view operator: the overload that returns a new tensor.
  std::optional<c10::OperatorHandle> functional;
  bool reshapesInPlace = false;
  /// Autograd calls it, or does without, depending on who else holds a gradient. That may differ by rank.
  bool keepsGradients = false;
  /// A backward kernel, which may take what its forward saved to be as dense as that made it.
  bool readsSaved = false;
  /// It multiplies or divides its first operand by its second.
  bool scales = false;
  /// It does the same to each entry of its lists, as the foreach operators and fused optimizers do.
  bool takesLists = false;
  /// It sorts, or gives the same integers on every device; see host_copies.h.
  bool followedOnHost = false;

  /// Operators outside ATen can be defined again under the same name.
  std::optional<c10::FunctionSchema> definition;
};

const Traits& traitsOf(const c10::OperatorHandle& op);

}  // namespace shardwright
