// Everything that the plugin borrows from PyTorch's internals. A release that moves one of these fails to
// compile here or in torch_internals.cpp, and nowhere else.
#pragma once

#include <c10/core/DispatchKeySet.h>
#include <c10/core/Storage.h>

#include <memory>
#include <optional>
#include <vector>

namespace at {
class Tensor;
}
namespace torch::autograd {
struct FunctionPreHook;
struct Node;
struct ViewInfo;
}  // namespace torch::autograd

namespace shardwright {

/// The dispatch key `CustomRNGKeyId` marks a sharded tensor. It outranks every dense backend and is no
/// backend bit. A key takes one fallback, so no other library in the process may use it.
constexpr auto kShardedKey = c10::DispatchKey::CustomRNGKeyId;
/// The dispatch key `TESTING_ONLY_GenericWrapper` lies above autograd. A sharded tensor has it too, so that
/// each operator is seen at its first use.
constexpr auto kFirstUseKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;
/// The dispatch key `DeferredInit`, which torchdistx also uses, is on while a graph is recorded. It lies
/// above autograd and sees factories.
constexpr auto kRecordKey = c10::DispatchKey::DeferredInit;

static_assert(kShardedKey > c10::DispatchKey::Dense && kShardedKey < c10::DispatchKey::ADInplaceOrView);
static_assert(kFirstUseKey > c10::DispatchKey::AutocastCUDA && kRecordKey > c10::DispatchKey::AutocastCUDA);

// TORCH_LIBRARY_IMPL for each of those keys. It takes a key only by its name.
#define SHARDWRIGHT_SHARDED_IMPL(space, m) TORCH_LIBRARY_IMPL(space, CustomRNGKeyId, m)
#define SHARDWRIGHT_FIRST_USE_IMPL(space, m) TORCH_LIBRARY_IMPL(space, TESTING_ONLY_GenericWrapper, m)
#define SHARDWRIGHT_RECORD_IMPL(space, m) TORCH_LIBRARY_IMPL(space, DeferredInit, m)

namespace internals {

using GradientHooks = std::vector<std::unique_ptr<torch::autograd::FunctionPreHook>>;

// Where a tensor's gradient arrives.
struct GradientEdge {
  GradientHooks* hooks;
  uint32_t slot;
  torch::autograd::Node* maker;  // null for a leaf
};

/// The hook lists of `AutogradMeta` and of its node, so that our hook can run before the user's. It reads the
/// fields directly, because `Tensor::grad_fn` may replay a view, which cannot be done below autograd.
std::optional<GradientEdge> gradientEdgeOf(const at::Tensor& tensor);

/// The hooks of `AutogradMeta` and the engine's `get_current_graph_task_exec_info` tell whether only the
/// addition to `.grad` will see a leaf's gradient, in which case a bucket may deliver it later.
bool onlyAccumulates(const at::Tensor& leaf);

/// `set_history` makes a node of ours the maker of a tensor. Releases differ in the pointer that owns a node.
void setHistory(const at::Tensor& tensor, std::unique_ptr<torch::autograd::Node> node);

/// The engine's `get_current_graph_task_id` tells whether this thread runs a backward pass or its callbacks.
bool isInGraphTask();

/// `StorageImpl::release_data_and_set_meta_custom_data_ptr_error_msg_` makes a storage without data raise our
/// message when it is read.
void refuseAccess(c10::StorageImpl& storage, const char* message);

/// `StorageImpl::set_materializer`, or `set_throw_on_mutable_data_ptr` before it, makes such a storage raise
/// only when it is written.
void refuseWrites(c10::StorageImpl& storage, void (*raise)(c10::StorageImpl*));

/// `torch::jit::overrideCanFuseOnGPU` stops TorchScript from fusing operators into kernels that take raw
/// pointers. Its guards cannot tell a sharded tensor from a plain one, so the first sharded CUDA tensor calls
/// this.
void stopScriptFusion();

/// The `ViewInfo` of `DifferentiableViewMeta` says how autograd makes a view again after a write. A sharded
/// view gets a `ViewFunc` that replays its operators, where `as_strided` would gather. Null for no view.
torch::autograd::ViewInfo* backwardViewOf(const at::Tensor& tensor);

}  // namespace internals
}  // namespace shardwright
