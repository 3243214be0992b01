// Choosing layouts from a rule. The choice is a pure function of global facts, so all ranks agree.
#pragma once

#include "plugin/rules/rule.h"

namespace shardwright {

/// How reluctantly a split tensor is moved.
enum class Weight : uint8_t { Activation, Leaf, Parameter };

struct OperandFacts {
  LayoutPtr layout;
  int64_t elementBytes = 4;
  Weight weight = Weight::Activation;
  /// Integer sums are settled before use, as promotion and division would round each piece.
  bool floating = true;
  /// A Python number, which has no pieces.
  bool number = false;
  bool written = false;
  /// A write may leave the tensor in another layout.
  bool movable = false;
  /// A bit per axis on which this value has been gathered before, so that its consumers share the cost.
  uint8_t gathered = 0;
  /// For a pending sum that may travel in a narrower dtype than its own: the bytes of that. Otherwise 0.
  int64_t sumBytes = 0;
  bool inBackward = false;
};

struct Choice {
  /// Per mesh axis: whole; pending, if sums pass through; or a split of the factor `dim`.
  Placements factors;
  std::vector<LayoutPtr> operands;
  /// Per mesh axis, the split to which the first result is then scattered, or whole for none. May be empty.
  Placements scatters;
};

Choice choose(const Rule& rule, const std::vector<OperandFacts>& facts);

}  // namespace shardwright
