// The cached decisions for one kind of call to an operator that has a rule.
#pragma once

#include "plugin/dispatch/invocation.h"

namespace shardwright {

struct CallPlan {
  struct Output {
    /// Null for an undefined result.
    LayoutPtr layout;
    at::DimVector strides, localStrides;
    at::TensorOptions options;
  };
  enum class Way : uint8_t { Fallback, Operator, OnPieces, Across, Zeros };

  Way way = Way::Fallback;
  Rule rule;
  std::vector<OperandFacts> facts;
  Choice choice;
  /// This rank's share of each factor.
  Shape localSizes;
  /// An empty share of a summed factor is replaced by zeros, so that the rank still adds the addend.
  bool padsEmpty = false;
  /// A whole term that another rank adds to the sum, and the number that stands for it here. -1 for none.
  int absentTerm = -1;
  Tensor zero;
  /// For the result's Record::widenedFrom.
  SumType widenedFrom;

  /// The tensors among the results, counted across lists. Empty if the operator was not probed.
  std::vector<Output> outputs;
  /// The probe's results, which tell a rank that does not run the operator what form they have.
  Stack sample;
};

/// Chooses layouts, and then runs the operator once on tiny tensors, the probe, to learn its results' dtypes,
/// order in memory and remaining sizes. Throws the single-device error if the call is wrong.
std::shared_ptr<const CallPlan> makePlan(const Invocation& invocation);

}  // namespace shardwright
