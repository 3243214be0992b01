// gloo's exchanges as sends and receives from the caller's thread. gloo's own post as many messages from a
// worker, and waking that and then the caller takes a third of a small exchange's time.
// The caller must wait for them: the buffers of one that is dropped are never freed.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace shardwright {

/// Like alltoall_base on flat tensors of bytes, which it calls unless the backend is gloo.
c10::intrusive_ptr<c10d::Work> startAllToAll(c10d::ProcessGroup& group, at::Tensor& to, at::Tensor& from,
                                             std::vector<int64_t>& receive, std::vector<int64_t>& send);

/// Like _allgather_base on flat tensors of bytes, which it calls unless they are few and the backend is gloo.
c10::intrusive_ptr<c10d::Work> startAllGather(c10d::ProcessGroup& group, at::Tensor& to, at::Tensor& from);

}  // namespace shardwright
