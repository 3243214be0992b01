// What those who hand a process group's tensors to a channel have in common.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "plugin/comm/shared/channel.h"

namespace shardwright::shared {

/// Of a contiguous tensor.
inline Bytes memoryOf(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};
}

/// Consecutive parts of those lengths.
std::vector<Bytes> cut(Bytes all, const std::vector<int64_t>& lengths);

/// Runs an all-to-all of flat bytes on the group's own backend, and waits for it.
using AllToAll = std::function<void(at::Tensor& to, at::Tensor& from, std::vector<int64_t>& receive,
                                    std::vector<int64_t>& send)>;

/// Channel::join, unless SHARDWRIGHT_SHARED_MEMORY forbids it. `gather` fills the other ranks' rows of bytes.
std::shared_ptr<Channel> join(int rank, int ranks, c10::function_ref<void(const at::Tensor& rows)> gather,
                              AllToAll allToAll, std::function<bool()> isWanted);

/// A Sleeper for one collective, which ends its waits at the backend's timeout.
class Deadline {
 public:
  explicit Deadline(c10d::Backend& backend) : backend_(backend) {}
  void operator()(c10::function_ref<void()> nap);

 private:
  c10d::Backend& backend_;
  std::optional<std::chrono::steady_clock::time_point> since_;
};

}  // namespace shardwright::shared
