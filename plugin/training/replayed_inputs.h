// Comparing the plain tensors that a CUDA graph reads, with no launch or wait of its own in a replay.
//
// The graph's last kernels mix a sample of each into a running sum. After every so many replays, those sums
// go to the backlog.
#pragma once

#include "plugin/training/replica_hashes.h"

namespace shardwright::replays {

using Replicas = std::vector<std::pair<std::vector<at::Tensor>, Likeness>>;

class ReplayedInputs : public std::enable_shared_from_this<ReplayedInputs> {
 public:
  /// Call before the capture begins. Memory of the graph's own pool would be overwritten by each replay.
  explicit ReplayedInputs(at::Device device);

  /// Call last in the capture. Those whose likeness has `restart` are also compared whole after some replays.
  void sumUp(Replicas replicas);
  /// Raises on all ranks if the tensors differ, or have lately.
  void afterReplay();
  /// Call when the graph goes. Only the sums stay, until they have been compared.
  void release();

 private:
  void compareNow();
  void handOver();

  at::Tensor memory_;
  Replicas replicas_;
  /// For each of `replicas_`, the sums of their tensors.
  std::vector<std::vector<at::Tensor>> sums_;
  std::optional<c10::Stream> stream_;
  uint64_t replays_ = 0, summed_ = 0;
};

}  // namespace shardwright::replays
