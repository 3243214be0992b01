// One call as it passes through dispatch, and the ways of running it.
#pragma once

#include <c10/util/FunctionRef.h>

#include "plugin/dispatch/traits.h"
#include "plugin/tensor/tensor.h"

namespace shardwright {

struct Invocation {
  /// A defined tensor among the arguments.
  struct Slot {
    int arg, element;
    Tensor tensor;
    /// Null for a plain tensor.
    Value* value;
    bool written;
  };

  /// Checks that the operands are on one mesh, and watches their gradients.
  Invocation(const Traits& traits, Stack& stack);

  const Traits& traits;
  Stack& stack;
  /// Where the arguments start on the stack; the results will start there too.
  size_t first;
  c10::SmallVector<Slot, 4> slots;
  const Mesh* mesh = nullptr;
  /// The operands' layouts, and a hint's, are all whole.
  bool whole = true;
  bool pending = false;
  LayoutPtr hint;
  /// In a dry run: the results on one device, without data. The operator itself then need not run.
  const Stack* known = nullptr;

  IValue* args() const { return stack.data() + first; }
  Call call() const { return {traits.op, Stack(stack.begin() + static_cast<int64_t>(first), stack.end())}; }
  /// Moves one tensor per slot into the arguments.
  void substitute(c10::SmallVectorImpl<Tensor>& tensors);
  /// Calls the operator on the arguments as they now stand.
  void runOperator();
  void finish(Stack results);
  /// Whether result `k` is an argument that the operator hands back. If so, puts the caller's tensor there.
  bool handBack(size_t k);
};

/// The Python number that a tensor wraps.
inline at::Scalar numberIn(const Tensor& wrapped) {
  if (wrapped.scalar_type() == at::kDouble) return *wrapped.const_data_ptr<double>();
  return wrapped.scalar_type() == at::kLong ? *wrapped.const_data_ptr<int64_t>() : wrapped.item();
}

/// Every rank runs the operator on all of each operand, gathering those that are split.
void runWhole(Invocation& invocation);
/// The same, for an operator that has no rule for this call: it warns, or raises in strict mode.
void runFallback(Invocation& invocation);
void runView(Invocation& invocation);
/// Returns false, having done nothing, if the rule does not cover the call.
bool runByRule(Invocation& invocation);

/// One-element results are made whole at once, so that one rank alone may read them.
Tensor published(Tensor result);

/// Takes whichever of those ways suits the call, unless a kernel of the operator's own does the work.
void run(Invocation& invocation);

/// Readies an operator for sharded tensors. One with a kernel of its own on kFirstUseKey must call it.
void adoptOperator(const c10::OperatorHandle& op);

/// The kernel behind every operator on sharded tensors.
void dispatch(const c10::OperatorHandle& op, Stack* stack);
/// The same with all its checks, where `way` takes the place of `run`. Nothing may be offloaded.
void dispatchAs(const Traits& traits, Stack& stack, c10::function_ref<void(Invocation&)> way);
/// What `dispatch` begins with once anything is offloaded. It comes back for the call, or for parts of its
/// lists.
void dispatchOffloaded(const Traits& traits, Stack& stack);

}  // namespace shardwright
