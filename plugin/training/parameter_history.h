// What a parameter learns from one step to the next.
#pragma once

#include "plugin/tensor/value.h"

namespace shardwright {

class Bundle;

struct ParameterState {
  ParameterState() = default;
  ParameterState(const ParameterState&) = delete;
  ParameterState& operator=(const ParameterState&) = delete;
  ~ParameterState() { leaveBundle(); }
  /// In bundle.cpp.
  void leaveBundle();

  /// How many backward passes have made up the present gradient and the two before it; see buckets.h.
  int passes = 0;
  std::array<int, 2> earlierPasses{};
  uint64_t gradientWrites = 0;
  /// The elements of the latest bucket that its gradient began.
  std::shared_ptr<int64_t> bucketSize = std::make_shared<int64_t>(0);
  /// A gradient that several ranks have each computed whole is replaced by the first one's.
  bool equalizes = false;

  /// For an `F` parameter: those that it is gathered with, and its place among them.
  std::shared_ptr<Bundle> bundle;
  size_t seat = 0;
  /// Its gathered copy stays until it is written.
  bool keepsCopy = false;
  /// For the stand-in of such a parameter in a recording: gives the copy, as an input of the graph.
  std::function<Tensor(const LayoutPtr&, at::ScalarType)> copyAsInput;
};

inline ParameterState& stateOf(Value& value) {
  std::shared_ptr<ParameterState>& state = value.record().parameter;
  if (!state) state = std::make_shared<ParameterState>();
  return *state;
}

}  // namespace shardwright
