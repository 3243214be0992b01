// Hooks that give gradients the layouts that users and backward operators expect.
#pragma once

#include "plugin/layout/thread_scope.h"
#include "plugin/tensor/tensor.h"

namespace shardwright {

/// Call on each operand. A plain tensor will get a plain, whole gradient, and a sharded leaf one in its own
/// layout, except that a sum stays pending where the leaf is whole.
void watchGradient(const Tensor& tensor);

/// Leaves a split tensor's layout on its edge of the autograd graph. A pending gradient is scattered to
/// match.
/// For a cast, `atSource` leaves it with the tensor that was cast, where all its casts' gradients meet.
void rememberLayout(const Tensor& tensor, bool atSource = false);

/// The `F` axis along which a gradient could be scattered in a bucket, or -1.
int bucketAxis(const Layout& now, const Layout& wanted);

/// Whether the program has put a hook on the node or on its tensors, or has asked to retain their gradients.
bool hasUsersHooks(torch::autograd::Node& node);

/// For forward code that runs inside backward. It gets no hints.
using ForwardAgain = ThreadScope<struct ForwardAgainTag>;

/// Inside a backward formula, the layout that was left for the forward operator's input; else null.
LayoutPtr gradientHint(uint32_t input = 0);

}  // namespace shardwright
