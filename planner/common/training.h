#pragma once

// What precision and optimizer make a parameter cost.

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include "planner/common/basics.h"

namespace shardwright::planner {

// The amp kinds are torch.autocast: the weights, the residual stream and the norms stay in fp32.
enum class Precision { kBf16, kFp16, kAmpBf16, kAmpFp16, kFp32 };
inline constexpr std::array<std::string_view, 5> kPrecisionNames{"bf16", "fp16", "amp_bf16", "amp_fp16",
                                                                 "fp32"};

// Of the operands of a matrix product.
inline int elementBytes(Precision precision) { return precision == Precision::kFp32 ? 4 : 2; }
// Of a weight as the model holds it, and of the residual stream.
inline int weightBytes(Precision precision) {
  return precision == Precision::kBf16 || precision == Precision::kFp16 ? 2 : 4;
}

// For one trained parameter.
struct ParameterBytes {
  double weight = 0;
  double gradient = 0;
  double optimizer = 0;
  double total() const { return weight + gradient + optimizer; }
};

struct Optimizer {
  int states = 2;  // tensors for each parameter; Adam has two moments
  // It keeps an fp32 copy of each narrower weight, and its states in fp32, as Megatron's and DeepSpeed's do.
  // Those of torch.optim keep no copy, and their states have the weight's type.
  bool masterWeights = false;

  ParameterBytes bytesFor(double weight) const {
    const double state = masterWeights ? std::max(weight, 4.0) : weight;
    return {weight, weight, state * (states + (state > weight ? 1 : 0))};
  }

  // What an update moves through memory. Megatron's reads and writes all states once, and moves 14 bytes more
  // to unscale, clip and zero. Those of torch.optim pass over tensors of the weight's size: SGD 3 times,
  // Adam 18.
  double updateBytes(double weight) const {
    return masterWeights ? 2 * bytesFor(weight).total() + 14 : (3 + 7.5 * states) * weight;
  }
};

inline std::string describe(const ParameterBytes& bytes) {
  return cat(bytes.total(), " bytes a parameter: ", bytes.weight, " weight, ", bytes.gradient, " gradient, ",
             bytes.optimizer, " optimizer");
}

}  // namespace shardwright::planner
