// What a parameter learns from one step to the next.
#pragma once

#include "plugin/comm/in_flight.h"
#include "plugin/tensor/value.h"

namespace shardwright {

struct ParameterState {
  /// How many backward passes have made up the present gradient and the two before it; see buckets.h.
  int passes = 0;
  std::array<int, 2> earlierPasses{};
  uint64_t gradientWrites = 0;

  /// The `F` parameter that was gathered next, in forward and in backward. It is fetched ahead once it has
  /// followed twice running.
  struct Successor {
    std::weak_ptr<ParameterState> state;
    c10::weak_intrusive_ptr<Value> root{ValuePtr()};
    LayoutPtr from, to;
    at::TensorOptions options;
    bool confirmed = false;
  };
  std::array<Successor, 2> successors;

  /// A gathered copy, until the parameter is written. It may still be on its way.
  struct Copy {
    LayoutPtr layout;
    uint64_t stamp = 0;
    /// False once its use has taken it away.
    bool held = false;
    /// The ranks' flat pieces, until they are put together as `data`.
    Tensor stacked, data;
    InFlight flight;
  };
  Copy copy;
  /// The copy outlives its first use.
  bool keepsCopy = false;
};

inline ParameterState& stateOf(Value& value) {
  std::shared_ptr<ParameterState>& state = value.record().parameter;
  if (!state) state = std::make_shared<ParameterState>();
  return *state;
}

}  // namespace shardwright
