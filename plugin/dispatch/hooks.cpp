// Where sharded tensors enter PyTorch's dispatcher.
//
// A fallback on the sharded key is not enough: an explicit composite kernel outranks it, and operators can be
// defined at any time. So a sharded tensor also has a key above all others. An operator lands there at its
// first use; it is then given the sharded kernel, and a fallthrough so that it does not land there again.
#include <c10/util/flat_hash_map.h>
#include <torch/library.h>

#include <mutex>

#include "plugin/dispatch/invocation.h"
#include "plugin/tensor/api.h"

namespace shardwright {
namespace {

using c10::DispatchKey;

// These outrank the sharded key, and their kernels would take a sharded operand for a meta tensor.
constexpr c10::DispatchKeySet kOtherFormats({DispatchKey::Sparse, DispatchKey::SparseCsr,
                                             DispatchKey::MkldnnCPU, DispatchKey::NestedTensor});

bool hasAnyKernel(const c10::OperatorHandle& op, std::initializer_list<DispatchKey> keys) {
  return std::ranges::any_of(keys, [&](DispatchKey key) { return op.hasKernelForDispatchKey(key); });
}

// Sparse tensors are never sharded, so they meet whole, plain operands.
void runPlain(const c10::OperatorHandle& op, Stack& stack) {
  const Traits& traits = traitsOf(op);
  const size_t first = stack.size() - traits.written.size();
  const Stack original(stack.begin() + static_cast<int64_t>(first), stack.end());
  for (size_t k = first; k < stack.size(); ++k)
    mapTensors(stack[k], [](const Tensor& tensor) { return full(tensor); });
  const Stack wholes(stack.begin() + static_cast<int64_t>(first), stack.end());
  op.callBoxed(stack);
  for (size_t k = 0; k < original.size(); ++k)
    if (traits.written[k] && original[k].isTensor() && isSharded(original[k].toTensor()))
      original[k].toTensor().copy_(wholes[k].toTensor());
  for (size_t k = 0; k < traits.returned.size(); ++k)
    if (traits.returned[k] >= 0) stack[first + k] = original[traits.returned[k]];
}

void firstUse(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  thread_local ska::flat_hash_map<c10::OperatorHandle, bool> buildsSparse;
  auto known = buildsSparse.find(op);
  if (known == buildsSparse.end()) {
    adoptOperator(op);
    known = buildsSparse
                .emplace(op, op.schema().name().starts_with("aten::") &&
                                 op.schema().name().find("sparse_c") != std::string::npos)
                .first;
  }
  if (known->second || (keys.raw_repr() & kOtherFormats.raw_repr()) != 0) return runPlain(op, *stack);
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kFirstUseKey), stack);
}

}  // namespace

void adoptOperator(const c10::OperatorHandle& op) {
  static std::mutex mutex;
  static auto* const registrations =
      new std::unordered_map<c10::OperatorHandle, std::vector<c10::RegistrationHandleRAII>>;
  const std::lock_guard lock(mutex);
  const auto [entry, fresh] = registrations->try_emplace(op);
  if (!fresh) return;
  const auto add = [&, &handles = entry->second](DispatchKey key, c10::KernelFunction function) {
    handles.push_back(c10::Dispatcher::singleton().registerImpl(op.operator_name(), key, std::move(function),
                                                                std::nullopt, nullptr, "shardwright"));
  };
  if (hasAnyKernel(op, {DispatchKey::CompositeExplicitAutograd,
                        DispatchKey::CompositeExplicitAutogradNonFunctional}) &&
      !op.hasKernelForDispatchKey(kShardedKey))
    add(kShardedKey, c10::KernelFunction::makeFromBoxedFunction<&dispatch>());
  const bool mixesFormats = hasAnyKernel(op, {DispatchKey::SparseCPU, DispatchKey::SparseCsrCPU,
                                              DispatchKey::SparseMeta, DispatchKey::MkldnnCPU});
  const auto tensors = std::ranges::count_if(op.schema().arguments(), [](const c10::Argument& argument) {
    return argument.type()->str().find("Tensor") != std::string::npos;
  });
  const bool takesList = op.schema().name().ends_with("cat");
  const bool maySeeSparse =
      (mixesFormats && (tensors > 1 || takesList)) || op.schema().name().find("sparse") != std::string::npos;
  if (!maySeeSparse && !op.hasKernelForDispatchKey(kFirstUseKey))
    add(kFirstUseKey, c10::KernelFunction::makeFallthrough());
}

SHARDWRIGHT_SHARDED_IMPL(_, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&dispatch>()); }

SHARDWRIGHT_FIRST_USE_IMPL(_, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&firstUse>()); }

}  // namespace shardwright
