// The layouts of a linear layer's results, where its operands already lie as its products need them.
#pragma once

#include "plugin/layout/layout.h"

namespace shardwright {

struct LinearPlan {
  struct Result {
    LayoutPtr layout;
    /// The same with all dims but the last joined, as the product makes it.
    LayoutPtr matrix;
  };

  /// As the operands lie. `bias` may be null.
  LayoutPtr input, weight, bias;
  /// As the products read them, with their `F` axes gathered.
  LayoutPtr usedWeight, usedBias;
  /// Its layout is null if something else would have to move.
  Result output;
  Result inputGradient, weightGradient;
  LayoutPtr outputGradient;
  /// Of a pending sum's ranks, the first adds the bias.
  bool addsBias = true;
};

/// On each axis the rows, the outputs or the inputs may be split. It agrees with the rules of mm and addmm.
LinearPlan planLinear(const LayoutPtr& input, const LayoutPtr& weight, const LayoutPtr& bias);

}  // namespace shardwright
