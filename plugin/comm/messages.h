// gloo's exchanges as sends and receives from the caller's thread. gloo's own post as many messages from a
// worker, and waking that and then the caller takes a third of a small exchange's time.
// The caller must wait for them: the buffers of one that is dropped are never freed.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace shardwright {

/// Each list has a flat tensor of bytes for every rank.
c10::intrusive_ptr<c10d::Work> postMessages(c10d::ProcessGroup& group, at::TensorList incoming,
                                            at::TensorList outgoing);

}  // namespace shardwright
