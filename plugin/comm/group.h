// The seam over c10d. A graph does not hold these calls, but the operators of
// collectives.h that make them. Every call returns once its result is safe to use on the current stream.
#pragma once

#include <ATen/core/Tensor.h>

#include "plugin/layout/mesh.h"

namespace shardwright {

/// All tensors are flat and contiguous. Calls that only move data take any dtype. Inside a Deferral, a call
/// whose steps are dropped is still waited for, so that it never writes to memory that has a new owner.
class Group {
 public:
  explicit Group(const Axis& axis) : axis_(axis) {}

  /// The record for the backend with which the c10d group of that name carries tensors of that device type.
  static Backend backendOf(const std::string& group, const std::string& device);
  /// The c10d group of that name as an axis of no mesh. While that has no name, any thread may use it, so
  /// SHARDWRIGHT_CHECK leaves its collectives alone.
  static Axis asAxis(const std::string& group, const std::string& device);

  /// Counts are in elements, one per rank. `kind` is the name in the traffic log.
  at::Tensor allToAll(const at::Tensor& input, std::vector<int64_t> send, std::vector<int64_t> receive,
                      std::string_view kind) const;
  /// The result is `into`, if that is given and can be. `input` may be this rank's own part of it.
  at::Tensor allGather(const at::Tensor& input, std::string_view kind, const at::Tensor& into = {}) const;
  /// Every rank's numbers, one after another. They pass between the hosts; see lockstep::meet.
  std::vector<int64_t> meet(const std::vector<int64_t>& numbers) const;
  /// The values at coordinate `root`. These two may overwrite `buffer`.
  at::Tensor broadcast(const at::Tensor& buffer, int root = 0) const;
  at::Tensor allReduce(const at::Tensor& buffer) const;
  at::Tensor reduceScatter(const at::Tensor& input) const;
  /// Whether those two beat an exchange and a local sum. All ranks agree.
  bool reduces() const;

 private:
  const Axis& axis_;
};

/// Runs `step`, which belongs to a collective. Its failure becomes an error that names the collective.
void namingFailure(std::string_view kind, const Axis& axis, std::string_view cause,
                   c10::function_ref<void()> step);

}  // namespace shardwright
