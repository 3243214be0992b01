#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace shardwright {

/// Makes `backend` the group's own for CPU tensors, with shared memory in front of it if all members can
/// share some. That takes the common collectives, each of which has finished when it returns. Every member
/// must call this, on a group that has no backend of the type CUSTOM yet.
void useSharedMemory(c10d::ProcessGroup& group, const c10::intrusive_ptr<c10d::Backend>& backend);

}  // namespace shardwright
