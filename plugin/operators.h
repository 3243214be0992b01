// Defining the operators of torch.ops.shardwright, and calling them from C++.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace shardwright {

/// The schema of an operator that TorchScript must neither drop nor reorder, and whose results may alias
/// anything.
inline c10::FunctionSchema conservative(const char* schema) {
  return torch::schema(schema, c10::AliasAnalysisKind::CONSERVATIVE);
}

template <class Kernel>
auto typedOperator(const char* name, Kernel* /*likeThis*/) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Kernel>();
}

}  // namespace shardwright
