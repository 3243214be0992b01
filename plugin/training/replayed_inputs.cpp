#include "plugin/training/replayed_inputs.h"
#include <ATen/ops/add.h>
#include <ATen/ops/zeros.h>

#include "plugin/comm/streams.h"
#include "plugin/comm/traffic.h"
#include "plugin/layout/error.h"
#include "plugin/training/backlog.h"

namespace shardwright::replays {
namespace {

// The first replays compare whole tensors and wait for that, as does one in so many later.
constexpr uint64_t kWaitingReplays = 2, kWaitEvery = 1024, kSummedReplays = 32;
constexpr int64_t kSummedElements = 1 << 15;
// Earlier samples fade slowly and change sign, so that a common mean does not drown one replay's difference.
constexpr double kFading = -0.97;
constexpr int64_t kOdd = 0x2545F4914F6CDD1D;

}  // namespace

ReplayedInputs::ReplayedInputs(at::Device device) {
  const Aside aside;
  const c10::InferenceMode ordinary(false);
  memory_ = at::zeros({kSummedElements}, at::TensorOptions(device).dtype(at::kLong));
}

void ReplayedInputs::sumUp(Replicas replicas) {
  const Aside aside;
  replicas_ = std::move(replicas);
  int64_t used = 0;
  for (const auto& [tensors, likeness] : replicas_) {
    std::vector<at::Tensor>& own = sums_.emplace_back();
    for (const at::Tensor& tensor : tensors) {
      const at::Tensor sample = thinned(tensor);
      const bool isReal = sample.is_floating_point() && sample.element_size() > 1;
      const bool isWhole = at::isIntegralType(sample.scalar_type(), true) &&
                           !at::isBarebonesUnsignedType(sample.scalar_type());
      if (!(isReal || isWhole) || sample.device() != memory_.device() ||
          used + sample.numel() > kSummedElements)
        continue;
      at::Tensor sum =
          memory_.narrow(0, used, sample.numel()).view(isReal ? at::kDouble : at::kLong).view(sample.sizes());
      used += sample.numel();
      own.push_back(at::add_out(sum, sample, sum, isReal ? at::Scalar(kFading) : at::Scalar(kOdd)));
    }
  }
  if (replicas_.empty()) memory_.reset();
}

void ReplayedInputs::release() {
  for (auto& [tensors, likeness] : replicas_) tensors.clear();
}

void ReplayedInputs::handOver() {
  if (std::exchange(summed_, 0) == 0) return;
  const Aside aside;
  streams::runOn(stream_, [&] {
    for (size_t k = 0; k < sums_.size(); ++k) {
      const Likeness& likeness = replicas_[k].second;
      Readings readings{.before = "in a CUDA graph, " + likeness.name, .axes = likeness.axes};
      for (const at::Tensor& sum : sums_[k])
        readings.entries.push_back({.sample = std::make_shared<HostSample>(sum), .mayRound = true});
      Backlog::of(likeness.mesh).add(std::move(readings));
    }
    memory_.zero_();
  });
}

void ReplayedInputs::compareNow() {
  try {
    for (const auto& [tensors, likeness] : replicas_)
      if (likeness.restart)
        requireAlike(tensors, likeness,
                     "Copy the same data into the CUDA graph's inputs on those ranks, or pass inputs= to "
                     "sw.parallelize if each has its own batch.");
  } catch (const Refusal&) {
    const Aside aside;
    memory_.zero_();  // The sums would tell of it again.
    throw;
  }
}

void ReplayedInputs::afterReplay() {
  if (replicas_.empty()) return;
  const traffic::Cause cause("shardwright::call");
  const traffic::Diversion unlogged;
  stream_ = streams::current(memory_.device());
  streams::noteUse(memory_);
  if (replays_ < kWaitingReplays || replays_ % kWaitEvery == 0) compareNow();
  ++replays_;
  std::vector<const Mesh*> meshes;
  for (const auto& [tensors, likeness] : replicas_)
    if (std::ranges::count(meshes, &likeness.mesh) == 0) meshes.push_back(&likeness.mesh);
  if (++summed_ < kSummedReplays) {
    for (const Mesh* mesh : meshes)
      Backlog::of(*mesh).flushBeforeFinishing(this, [own = shared_from_this()] { own->handOver(); });
    return;
  }
  handOver();
  for (const Mesh* mesh : meshes) Backlog::of(*mesh).meet({});
}

}  // namespace shardwright::replays
