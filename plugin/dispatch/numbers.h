// Arithmetic of a tensor with a Python number, which is half of an optimizer's calls.
#pragma once

#include "plugin/rules/registry.h"

namespace shardwright {

bool isArithmetic(const c10::FunctionSchema& schema);

/// On the CPU, such an operator casts its number to the tensor's dtype by four further operator calls. For
/// float32 this makes the same cast directly. Narrower dtypes compute with the uncast number, so it stays.
void castNumber(const Tensor& piece, IValue& other);

}  // namespace shardwright
