// For operators that keep a split only if the host knows a few of their operands' values, such as indices.
#pragma once

#include "ops/common/support.h"

namespace shardwright {

/// Whether a call on this mesh may wait for values. No graph can hold that, and a virtual mesh has none.
bool canReadValues(const Mesh& mesh);

/// All of an integer tensor, as contiguous int64 on the host. It waits for the device only once for each
/// value of a sharded tensor.
Tensor onHost(const Tensor& integers);
inline at::IntArrayRef numbersIn(const Tensor& host) {
  return {host.const_data_ptr<int64_t>(), static_cast<size_t>(host.numel())};
}
/// The numbers as a tensor on that device, without a wait.
Tensor onDevice(at::IntArrayRef numbers, at::Device device);

/// The owner of each index.
using Owners = std::vector<int>;
Owners ownersIn(const Split& split);
/// Adds to the last run if that has the same owner.
void extend(std::vector<Run>& runs, Run run);

}  // namespace shardwright
