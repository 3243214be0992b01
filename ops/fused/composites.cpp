// Operators that are composite on most devices but have one fused kernel on CUDA. A sharded tensor carries
// the meta device's key, for which PyTorch would take them apart above autograd, and save every step's
// result.

#include "ops/common/support.h"
#include "plugin/dispatch/invocation.h"

namespace shardwright {
namespace {

using c10::DispatchKey;

constexpr std::array kFusedOnCuda{"_fused_rms_norm", "mish_backward"};

// Only the composite's steps can exchange statistics.
bool normalisesSplitDim(const Call& call) {
  const Tensor input = call.tensor(0);
  for (int64_t d = input.dim() - std::ssize(call.ints("normalized_shape")); d < input.dim(); ++d)
    if (isSharded(input) && valueOf(input).layout()->splits(d)) return true;
  return false;
}

Call callOnTop(const c10::OperatorHandle& op, const Stack& stack) {
  return {op, Stack(stack.end() - std::ssize(op.schema().arguments()), stack.end())};
}

void atAutograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const Call call = callOnTop(op, *stack);
  const bool fuses = keys.has(kShardedKey) && call.tensor(0).is_cuda() && !normalisesSplitDim(call);
  op.callBoxedForDispatchKey(fuses ? DispatchKey::Autograd : DispatchKey::CompositeImplicitAutograd, *stack);
}

void onShardedOperands(const c10::OperatorHandle& op, Stack* stack) {
  if (normalisesSplitDim(callOnTop(op, *stack)))
    return op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, *stack);
  dispatch(op, stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradMeta, m) {
  for (const char* name : kFusedOnCuda)
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&atAutograd>());
}

SHARDWRIGHT_SHARDED_IMPL(aten, m) {
  for (const char* name : kFusedOnCuda)
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&onShardedOperands>());
}

}  // namespace shardwright
