#pragma once

#include <algorithm>
#include <array>
#include <numeric>
#include <span>
#include <string_view>

namespace shardwright::planner {

enum class Schedule { kGPipe, kOneFOneB, kInterleaved };
inline constexpr std::array<std::string_view, 3> kScheduleNames{"gpipe", "1f1b", "interleaved"};

// How a schedule turns the costs of stages into a step. A stage's *load* is the step time if all stages were
// like it. With p stages of v chunks and c micro-batches, the slowest stage sets the pace for c - 1/v slots,
// and each stage takes 1/v of a slot to fill and drain the pipeline.
struct Pipeline {
  int stages = 1;
  int microBatches = 1;
  int interleave = 1;  // chunks of layers per stage
  Schedule schedule = Schedule::kOneFOneB;

  double slots() const { return microBatches + (stages - 1.0) / interleave; }
  double load(double microBatchSeconds, double onceSeconds) const {
    return slots() * microBatchSeconds + onceSeconds;
  }

  double slowestWeight() const { return (microBatches - 1.0 / interleave) / slots(); }
  double sumWeight() const { return 1 / (interleave * slots()); }
  double stepSeconds(std::span<const double> loads) const {
    return slowestWeight() * std::ranges::max(loads) +
           sumWeight() * std::accumulate(loads.begin(), loads.end(), 0.0);
  }

  // How many micro-batches' activations the stage holds at its peak.
  double inFlight(int stage) const {
    if (stages == 1) return 1;
    const int later = stages - 1 - stage;
    double held = microBatches;
    if (schedule == Schedule::kOneFOneB) held = later + 1;
    if (schedule == Schedule::kInterleaved) held = (2.0 * later + (interleave - 1) * stages + 1) / interleave;
    return std::min<double>(held, microBatches);
  }
};

}  // namespace shardwright::planner
