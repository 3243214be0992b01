// The calls that a backend may do better in a way of its own. To add a backend, give it a file here with its
// Backend record and, if it needs one, its Transport, and name it in backends.cpp.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "plugin/layout/mesh.h"

namespace shardwright {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

/// By default, c10d's own calls. Tensors are flat bytes. Without `async`, the result may be null.
struct Transport {
  static const Transport& of(const Axis& axis);

  virtual ~Transport() = default;
  virtual WorkPtr allToAll(c10d::ProcessGroup& group, at::Tensor& to, at::Tensor& from,
                           std::vector<int64_t>& receive, std::vector<int64_t>& send, bool async) const;
  virtual WorkPtr allGather(c10d::ProcessGroup& group, at::Tensor& to, at::Tensor& from, bool async) const;
  virtual WorkPtr broadcast(c10d::ProcessGroup& group, at::Tensor& buffer, int root, bool async) const;
  /// These two take tensors in their own dtype.
  virtual WorkPtr allReduce(c10d::ProcessGroup& group, at::Tensor& buffer, bool async) const;
  virtual WorkPtr reduceScatter(c10d::ProcessGroup& group, at::Tensor& to, at::Tensor& from,
                                bool async) const;
  /// As Backend::reduces, for a transport that learns it at the group's first meeting.
  virtual bool reduces(const Axis& axis) const { return axis.backend.reduces; }
  /// Fills the other ranks' rows of a host tensor. This rank's has `bytes` bytes, and theirs any number.
  virtual void meet(c10d::ProcessGroup& group, const at::Tensor& rows, int64_t bytes) const;
  /// Waits for a call that it has started. Where that stops the host, a verdict of watch.h ends the wait.
  virtual void await(const c10d::ProcessGroup& /*group*/, c10d::Work& work) const { work.wait(); }
  /// What to wait for in place of a send or a receive that has been posted.
  virtual WorkPtr adopt(c10d::ProcessGroup& /*group*/, WorkPtr message) const { return message; }
};

/// Takes the record of an unknown backend on the same device.
Backend glooBackend(Backend usual, bool onHost);
/// Uses shared memory for a group whose ranks can share some, and `fallback` for the others. Both are for
/// host tensors.
std::unique_ptr<Transport> throughSharedMemory(const Transport& fallback);

/// After an error nobody may wait for a call, whose memory must then never get a new owner.
void keepForever(const std::vector<WorkPtr>& works, const std::vector<at::Tensor>& tensors = {});

}  // namespace shardwright
