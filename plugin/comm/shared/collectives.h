#pragma once

#include <c10/core/ScalarType.h>

#include <span>
#include <vector>

namespace shardwright::shared {

using Bytes = std::span<std::byte>;

/// Each call returns once this rank has its result.
class Collectives {
 public:
  virtual ~Collectives() = default;

  /// Each list has an entry for every rank.
  virtual void allToAll(const std::vector<Bytes>& incoming, const std::vector<Bytes>& outgoing) = 0;
  /// `from` may be this rank's own part of `to`.
  virtual void allGather(Bytes to, Bytes from) = 0;
  virtual void broadcast(Bytes data, int root) = 0;
  /// These two add in one order, so all ranks get the same bits.
  virtual void allReduce(Bytes data, c10::ScalarType dtype) = 0;
  virtual void reduceScatter(Bytes to, Bytes from, c10::ScalarType dtype) = 0;
};

}  // namespace shardwright::shared
