// Which offloaded buffers are on the accelerator: those used last, and those that will probably come next.
//
// Nothing here communicates, so the ranks need not agree on where a buffer is.
#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>

#include "plugin/layout/thread_scope.h"

namespace shardwright {

class Value;

namespace offload {

enum class Pool : uint8_t { Parameters, Gradients, Optimizer, Activations };

/// How many of a pool's buffers stay after their use, and how many are fetched ahead. A block's `F`
/// parameters are read twice, for their gather and a block later, and must stay in between.
struct Window {
  size_t behind, ahead;
  constexpr size_t size() const { return behind + ahead; }
};
constexpr Window windowOf(Pool pool) { return pool == Pool::Parameters ? Window{24, 12} : Window{8, 8}; }
/// So many buffers may be on their way to the host before a stream waits for the first.
constexpr size_t kMostDepartures = 4;
/// A tensor whose whole is smaller stays, as its copies would cost more than it takes.
constexpr int64_t kLeastBytes = 32 << 10;

namespace detail {
extern std::atomic<bool> used;
}
inline bool inUse() { return detail::used.load(std::memory_order_relaxed); }

/// From now on the tensor's buffer goes to the host when it is not needed. Only on an accelerator.
void enrol(const at::Tensor& tensor, Pool pool);
/// Call when backward has delivered a parameter's gradient. It is offloaded if the parameter is.
void enrolGradient(const at::Tensor& parameter);
/// The pool that the tensor is in. All ranks agree on that.
std::optional<Pool> poolOf(const at::Tensor& tensor);
void noteView(const c10::intrusive_ptr<Value>& view);
/// Call before the root's buffer is used.
void touch(Value& root);

/// Lasts while an operator runs. It counts its own writes, and nothing leaves until it has ended.
using InOperator = ThreadScope<struct InOperatorTag>;

/// Sends away what lies outside the pools' windows.
void trim();
/// The pool that the results of this thread's operators join.
std::optional<Pool>& poolOfResults();

}  // namespace offload
}  // namespace shardwright
