// What dispatch does with one call, found by running it on pieces without data.
#pragma once

#include "planner/model_search/prices.h"
#include "plugin/layout/reading.h"
#include "plugin/tensor/dry_run.h"

namespace shardwright::model_search {

/// What dispatch would find in an operand's Record.
struct OperandState {
  /// Null for a Python number.
  LayoutPtr layout;
  bool parameter = false, movable = false;
  AxisSet gathered = 0;
  SumType widenedFrom;
};

struct Outcome {
  /// The operands that it brings to another layout, in order.
  std::vector<DryRun::Read> reads;
  /// The operands whose gradients will be brought to their layouts.
  std::vector<size_t> remembered;
  /// Per operand, the axes on which its sum is paid afterwards.
  std::vector<AxisSet> settled;
  /// Null for an undefined result.
  std::vector<LayoutPtr> results;
  SumType widenedFrom;
  /// Without the reads.
  Price price;
  /// The result is a view; one that reads from a copy in another layout; a cast that shares its source's
  /// gathers.
  bool isView = false, copies = false, isCast = false;
};

/// A virtual mesh on which this process plays the rank at `here`. It lives as long as the process, since
/// dispatch's caches keep its layouts.
const Mesh& planningMesh(const Mesh& like, const Coordinates& here, const Backend& backend);

/// `hints` are what gradientHint would answer.
Outcome dispatchDry(const Signature& signature, const std::vector<OperandState>& operands,
                    const std::array<LayoutPtr, 2>& hints, const Mesh& mesh, const Machine& machine);
/// `travels` is the dtype in which a pending sum is sent, if not its own.
Price transferDry(const LayoutPtr& from, const LayoutPtr& to, at::ScalarType dtype, SumType travels,
                  const Machine& machine);

/// For the profiler: each call of a step on one CPU, with the name and the effort by which it is priced.
planner::Json effortsOfCalls(const Trace& step);

}  // namespace shardwright::model_search
