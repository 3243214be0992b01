// The gradients of one bundle of `F` parameters, on their way through one reduce-scatter.
#pragma once

#include "plugin/training/buckets.h"
#include "plugin/training/bundle.h"

namespace shardwright {

class ScatterBucket final : public Bucket, public std::enable_shared_from_this<ScatterBucket> {
 public:
  /// What all its members have in common. Without a bundle, a parameter is alone.
  struct Kind {
    std::shared_ptr<Bundle> bundle;
    const Axis* axis;
    at::ScalarType dtype;
    SumType sumType;
    streams::MaybeStream stream;
    bool operator==(const Kind&) const = default;
  };
  /// A parameter, and how often the gradient that it had before had been written.
  struct Delivery {
    Tensor parameter;
    std::optional<uint64_t> writesBefore;
  };

  explicit ScatterBucket(Kind kind) : kind_(std::move(kind)) {}

  const Kind& kind() const { return kind_; }
  const std::vector<Delivery>& deliveries() const { return deliveries_; }
  bool hasStarted() const { return started_; }
  bool isFull() const { return !kind_.bundle || deliveries_.size() >= kind_.bundle->trained; }

  /// The parameter has a gradient from now on, and whoever reads that finishes the bucket. One that it has
  /// already must be a root under `layout`.
  void add(const Tensor& parameter, const Piece& addend, const LayoutPtr& layout, int axis);
  void start() override;
  void finish() override;

 private:
  Kind kind_;
  bool started_ = false;
  std::vector<Delivery> deliveries_;
  std::vector<ValuePtr> gradients_;
  std::vector<Parcel> parcels_;
  /// The addends, and once it has started this rank's parts of their sums.
  std::vector<Tensor> data_;
  InFlight flight_;
};

}  // namespace shardwright
