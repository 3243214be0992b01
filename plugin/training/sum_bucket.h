// Pending gradients that are summed in one buffer, of which they then are parts.
#pragma once

#include <span>

#include "plugin/comm/in_flight.h"
#include "plugin/training/buckets.h"

namespace shardwright {

/// The size of an even share, since pieces may differ and all ranks must fill their buckets alike.
int64_t nominalBytes(const Layout& layout, at::ScalarType dtype);
/// The axes of several ranks over which a sum is still to be taken.
std::vector<const Axis*> pendingAxes(const Layout& layout);

class SumBucket final : public Bucket {
 public:
  /// With `last`, the members' gradients are expected to be complete.
  /// `size` holds the elements of the bucket that `first` began a step ago, and is told this one's.
  SumBucket(Value& first, bool last, std::shared_ptr<int64_t> size);

  /// Whether the gradient is large enough to be summed where it lies.
  static bool isAlone(Value& value);
  bool suits(Value& value, bool last) const;
  const Mesh& mesh() const { return *mesh_; }
  bool isLast() const { return last_; }
  bool isFull() const { return nominalBytes_ >= kBucketBytes; }

  void add(Value& value);
  void start() override;
  void finish() override;

 private:
  struct Member {
    c10::weak_intrusive_ptr<Value> value;
    LayoutPtr layout;
    /// Of its part of the buffer, in elements.
    int64_t offset;
  };

  Tensor unsharedMemory(const Member& member) const;
  void moveIn(std::span<const Member> members, bool forGood);

  at::TensorOptions options_;
  const Mesh* mesh_;
  std::vector<const Axis*> axes_;
  SumType sumType_;
  streams::MaybeStream stream_;
  bool last_;
  std::vector<Member> members_;
  int64_t nominalBytes_ = 0, elements_ = 0;
  std::shared_ptr<int64_t> size_;
  /// How many members lie in the buffer already.
  size_t movedIn_ = 0;
  Tensor sum_;
  InFlight flight_;
};

}  // namespace shardwright
