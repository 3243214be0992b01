// Plays a workload through the caching policy on a simulated device.
#pragma once

#include "allocator/options.h"
#include "allocator/replay/workload.h"
#include "allocator/simulated_device.h"

namespace shardwright::allocator {

struct Outcome {
  SimulatedDevice::Usage usage;
  std::optional<std::string> outOfMemory;  // the error's text, if the workload did not finish
};

// The device's part of an operation, which follows the allocator's. `stream` is the operation's, on `device`.
void advance(SimulatedDevice& device, const Operation& operation, Stream stream, std::vector<Work>& marks);

Outcome replay(const Workload& workload, const Options& options, size_t capacity);

// A capacity at which memory is plentiful.
size_t ampleCapacity(const Workload& workload);

// The first capacity at which the workload finishes, trying its peak of live bytes plus 0.25%, 0.5%, ...
// in steps that widen past 2%. Empty if none up to ampleCapacity() is enough.
std::optional<size_t> leastCapacity(const Workload& workload, const Options& options);

}  // namespace shardwright::allocator
