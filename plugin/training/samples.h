// Small stand-ins for a plain tensor's values, by which ranks compare it.
#pragma once

#include <ATen/core/Tensor.h>

#include "plugin/comm/recording.h"

namespace shardwright {

/// The share by which values from an accelerator may differ between ranks. Replicas of weights drift in their
/// last bits, and half precision then rounds activations differently.
constexpr double kRoughShare = 0.02;
constexpr int64_t kMostSampled = 4096;

/// Neither the program's modes nor a graph should see the work in its scope.
struct Aside {
  at::NoGradGuard noGrad;
  Unrecorded unrecorded;
  c10::impl::ExcludeDispatchKeyGuard unseen{c10::python_ks | c10::autocast_dispatch_keyset};
};

/// Whether it is neither sharded nor a wrapper, and has its elements in ordinary memory.
bool isPlain(const at::Tensor& tensor);

/// A view of up to a few thousand elements from all over the tensor.
at::Tensor thinned(const at::Tensor& tensor);
/// A copy of those, to be compared later. Undefined if the tensor is not plain, or if a CUDA graph is being
/// captured.
at::Tensor sampleOf(const at::Tensor& tensor);

/// A few bytes as they are, which takes no kernel. Otherwise a hash, or else the norm and a projection, which
/// change only a little if the values do. It lies on the tensor's device.
at::Tensor sketchOf(const at::Tensor& piece, bool exact);

/// An exact hash that is computed where the tensor lies. It waits for that device.
int64_t hashNow(const at::Tensor& tensor);

}  // namespace shardwright
