// For operators that keep a split only if the host knows a few of their operands' values, such as indices.
#pragma once

#include "ops/common/support.h"
#include "plugin/dispatch/host_copies.h"

namespace shardwright {

/// Whether a call on this mesh may wait for values. No graph can hold that, so this may end a recording.
/// A virtual mesh has none.
bool canReadValues(const Mesh& mesh);

/// Whether a backward formula is running, and not the forward of a checkpoint or a pass that is
/// differentiated.
inline bool isDifferentiating() { return inBackward() && !at::GradMode::is_enabled(); }

inline at::IntArrayRef numbersIn(const Tensor& host) {
  return {host.const_data_ptr<int64_t>(), static_cast<size_t>(host.numel())};
}
/// The numbers as a tensor on that device, without a wait.
Tensor onDevice(at::IntArrayRef numbers, at::Device device);

/// The owner of each index.
using Owners = std::vector<int>;
Owners ownersIn(const Split& split);

}  // namespace shardwright
