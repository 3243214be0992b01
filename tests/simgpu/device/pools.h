// Stream-ordered pools, and the allocations that are nodes of a graph.
#pragma once

namespace simgpu::runtime {

/// Whether a graph allocates this address, and has no memory behind it now. Needs the machine's lock.
bool awaitsLaunch(const void* address);

}  // namespace simgpu::runtime
