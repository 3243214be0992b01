// The seam over c10d. Every call returns once its result is safe to use on the current stream.
#pragma once

#include <ATen/core/Tensor.h>

#include "plugin/layout/mesh.h"

namespace shardwright {

/// All tensors are flat and contiguous. Calls that only move data take any dtype.
class Group {
 public:
  enum class Wait : uint8_t { Certain, Optional };

  explicit Group(const Axis& axis) : axis_(axis) {}

  /// gloo's reduce-scatter costs a whole all-reduce, and its all-reduce takes several round trips.
  bool hasFastReductions() const { return axis_.device != "cpu"; }
  static bool canSum(at::ScalarType dtype);
  /// This process's rank in the c10d group of that name.
  static int rankIn(const std::string& group);

  /// Counts are in elements, one per rank. `kind` is the name in the traffic log.
  at::Tensor allToAll(const at::Tensor& input, std::vector<int64_t> send, std::vector<int64_t> receive,
                      std::string_view kind) const;
  /// Inside a Deferral, only an `Optional` gather frees its buffers if nobody waits for it.
  at::Tensor allGather(const at::Tensor& input, std::string_view kind, Wait wait = Wait::Certain) const;
  /// Coordinate 0's values. These two may overwrite `buffer`.
  at::Tensor broadcast(const at::Tensor& buffer) const;
  at::Tensor allReduce(const at::Tensor& buffer) const;
  at::Tensor reduceScatter(const at::Tensor& input) const;

 private:
  const Axis& axis_;
};

}  // namespace shardwright
