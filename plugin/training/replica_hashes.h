// Hashes of the pieces that ranks must hold alike, taken without waiting for an accelerator.
//
// There a hash is computed in the stream's order and compared at a later call, once every rank has its own.
// The first calls of a kind do wait, so that a mistake in a program shows where it is made.
#pragma once

#include <ATen/core/Tensor.h>

namespace shardwright {

/// One rank's side of one comparison. All ranks make them in the same order.
class ReplicaHash {
 public:
  /// Calls with one `kind` form a series, which `restart` begins anew.
  ReplicaHash(const at::Tensor& piece, const std::string& kind, bool restart);

  /// To compare with the other ranks'.
  int64_t value() const { return value_; }
  /// Whether that stands for earlier calls' pieces rather than for this one.
  bool isLate() const { return late_; }
  /// How many hashes of earlier calls this rank could give next time.
  int64_t ready() const;
  /// Tells the least of all the ranks' ready().
  void agreeOn(int64_t count) const;

 private:
  struct Series;
  Series* series_ = nullptr;
  int64_t value_ = 0;
  bool late_ = false;
};

}  // namespace shardwright
