// The arithmetic of a call, read off its factors.
#pragma once

#include "plugin/rules/registry.h"

namespace shardwright {

/// The operator's rule, or the factors that its kernel declares. Nothing if neither covers the call.
std::optional<Rule> factorsOfCall(const Call& call);

struct Work {
  /// Floating-point operations in products, on one device. 0 for an operator that only streams its operands.
  double flops = 0;
  bool attends = false;
  /// Of the numbers that are multiplied.
  int64_t elementBytes = 4;
};

/// Two operands form a product if they share a factor that the result lacks. It takes one multiplication and
/// one addition for each combination of their indices: 2 m k n for "m k, k n -> m n".
Work workOf(const Call& call);

}  // namespace shardwright
