#include "planner/model_search/timeline.h"

#include <algorithm>
#include <span>

#include "plugin/layout/backend.h"

namespace shardwright::model_search {
namespace {

struct StageCost {
  Prediction memory;
  double microSeconds = 0, onceSeconds = 0, excess = 0;
  int recomputed = 0;
};

class StagePricer {
 public:
  StagePricer(const StepCost& cost, const Setting& setting, const planner::Hardware& hardware)
      : cost_(cost), setting_(setting), hardware_(hardware) {}

  StageCost best(int stage, int begin, int end) const {
    const auto own = std::span(cost_.segments).subspan(begin, end - begin);
    const auto blocks = static_cast<int>(std::ranges::count_if(own, &SegmentCost::isBlock));
    StageCost least = price(stage, begin, end, setting_.recompute.value_or(false) ? blocks : 0);
    if (setting_.recompute || least.memory.peak <= setting_.memory) return least;
    // The peak need not fall with each block: a block that is recomputed needs its memory again, later.
    for (int count = 1; count <= blocks; ++count) {
      const StageCost other = price(stage, begin, end, count);
      if (other.memory.peak < least.memory.peak) least = other;
      if (other.memory.peak <= setting_.memory) break;
    }
    return least;
  }

  Timeline total(const std::vector<int>& ends) const {
    Timeline timeline{.ends = ends};
    double sum = 0, slowest = 0, once = 0, traffic = 0;
    for (int stage = 0; stage < setting_.stages; ++stage) {
      const StageCost own = best(stage, stage == 0 ? 0 : ends[stage - 1], ends[stage]);
      if (own.memory.peak > timeline.prediction.peak) timeline.prediction = own.memory;
      timeline.excess = std::max(timeline.excess, own.excess);
      timeline.mostParameters = std::max(timeline.mostParameters, own.memory.parameters);
      timeline.recomputed.push_back(own.recomputed);
      sum += own.microSeconds;
      slowest = std::max(slowest, own.microSeconds);
      once = std::max(once, own.onceSeconds);
      traffic = std::max(traffic, own.memory.traffic);
    }
    timeline.prediction.seconds = sum + (setting_.microBatches - 1) * slowest + once;
    timeline.prediction.traffic = traffic;
    return timeline;
  }

 private:
  StageCost price(int stage, int begin, int end, int recomputed) const {
    StageCost result{.recomputed = recomputed};
    Prediction& memory = result.memory;
    PassCost micro, once = cost_.shared.once;
    double level = 0, peak = 0, largest = cost_.shared.largest, backwardSeconds = 0, bucket = 0;
    memory.parameters = cost_.shared.parameters;
    memory.gradients = cost_.shared.gradients;
    const auto run = [&](const PassCost& pass, double growth) {
      micro.seconds += pass.seconds;
      micro.background += pass.background;
      micro.traffic += pass.traffic;
      peak = std::max(peak, level + pass.peak);
      level += growth;
    };
    int blocks = 0;
    for (int s = begin; s < end; ++s) {
      const SegmentCost& own = cost_.segments[s];
      const bool drops = own.isBlock && blocks++ < recomputed;
      run(own.forward, drops ? own.outputBytes : own.forward.growth);
      memory.parameters += own.parameters;
      memory.gradients += own.gradients;
      largest = std::max(largest, own.largest);
      once.seconds += own.once.seconds;
      once.background += own.once.background;
      once.traffic += own.once.traffic;
    }
    const double saved = level;
    const bool accumulates = setting_.microBatches > 1;
    for (int s = end - 1; s >= begin; --s) {
      const SegmentCost& own = cost_.segments[s];
      if (own.isBlock && --blocks < recomputed) run(own.forward, own.forward.growth - own.outputBytes);
      run(own.backward, own.backward.growth - (accumulates ? own.gradientGrowth : 0));
      backwardSeconds += own.backward.seconds;
      // A bucket's buffer is made while its members still have their own.
      bucket += own.pendingGradients;
      if (bucket < kBucketBytes && s > begin) continue;
      peak = std::max(peak, level + std::min(bucket, static_cast<double>(kBucketBytes) + largest));
      bucket = std::fmod(bucket, kBucketBytes);
    }

    const bool allAtOnce = setting_.stages > 1 && setting_.schedule == planner::Schedule::kGPipe;
    const int held =
        allAtOnce ? setting_.microBatches : std::min(setting_.microBatches, setting_.stages - stage);
    // In backward: a block's copies and the next one's, and its whole gradients and the last one's. What lies
    // around the blocks keeps its copies and gradients throughout.
    double block = 0, around = cost_.shared.bundled;
    for (const SegmentCost& segment : std::span(cost_.segments).subspan(begin, end - begin))
      segment.isBlock ? block = std::max(block, segment.bundled) : around += segment.bundled;
    peak += 4 * block + 2 * around;
    peak += (held - 1) * saved + (accumulates ? memory.gradients : 0);
    for (const int edge : {stage > 0 ? begin : 0, stage + 1 < setting_.stages ? end : 0}) {
      if (edge == 0) continue;
      const double bytes = cost_.segments[edge - 1].outputBytes;
      micro.seconds += hardware_.seconds(planner::Collective::kSend, setting_.pipeline, bytes);
      micro.traffic += bytes;
      peak += bytes * held;
    }
    once.seconds +=
        hardware_.seconds(planner::Collective::kAllReduce, setting_.pipeline, cost_.shared.gradients);
    once.traffic +=
        planner::trafficShare(planner::Collective::kAllReduce, setting_.stages) * cost_.shared.gradients;

    memory.optimizer = setting_.optimizerStates * memory.gradients;
    peak = std::max(peak, memory.gradients + setting_.optimizerStates * largest) +
           cost_.inputBytes * setting_.microBatches;
    memory.peak = memory.parameters + memory.optimizer + peak;
    memory.activations = peak - memory.gradients;
    memory.traffic = setting_.microBatches * micro.traffic + once.traffic;
    result.microSeconds = micro.seconds + hardware_.exposed(micro.background, micro.seconds);
    result.onceSeconds =
        once.seconds + hardware_.exposed(once.background, std::max(0.0, backwardSeconds - micro.background));
    result.excess = std::max(0.0, memory.peak - setting_.memory) +
                    std::max(0.0, memory.parameters - setting_.parameterMemory);
    return result;
  }

  const StepCost& cost_;
  const Setting& setting_;
  const planner::Hardware& hardware_;
};

std::vector<int> possibleEnds(const StepCost& cost) {
  std::vector<int> ends;
  for (int s = 1; s <= std::ssize(cost.segments); ++s)
    if (cost.segments[s - 1].canCut || s == std::ssize(cost.segments)) ends.push_back(s);
  return ends;
}

std::vector<int> evenEnds(const StepCost& cost, int stages) {
  const std::vector<int> possible = possibleEnds(cost);
  std::vector<double> before{0};
  for (const SegmentCost& own : cost.segments)
    before.push_back(before.back() + own.forward.seconds + own.backward.seconds);
  std::vector<int> ends;
  auto next = possible.begin();
  for (int stage = 1; stage < stages; ++stage) {
    const auto distance = [&](int end) { return std::abs(before[end] - before.back() * stage / stages); };
    next = std::ranges::min_element(next, possible.end() - (stages - stage), {}, distance);
    ends.push_back(*next++);
  }
  ends.push_back(possible.back());
  return ends;
}

// The division whose worst stage is best: least over the limits, and then fastest.
std::vector<int> bestEnds(const StepCost& cost, int stages, const StagePricer& pricer) {
  struct Division {
    std::pair<double, double> worst{INFINITY, INFINITY};
    std::vector<int> ends;
  };
  const std::vector<int> possible = possibleEnds(cost);
  std::vector<Division> earlier{{{0, 0}, {}}};
  for (int stage = 0; stage < stages; ++stage) {
    std::vector<Division> longer;
    for (const int end : possible) {
      Division best;
      for (const Division& start : earlier) {
        const int begin = start.ends.empty() ? 0 : start.ends.back();
        if (begin >= end) break;
        const StageCost own = pricer.best(stage, begin, end);
        const std::pair worst{std::max(start.worst.first, own.excess),
                              std::max(start.worst.second, own.microSeconds)};
        if (worst >= best.worst) continue;
        best = {worst, start.ends};
        best.ends.push_back(end);
      }
      if (!best.ends.empty()) longer.push_back(std::move(best));
    }
    earlier = std::move(longer);
  }
  return earlier.back().ends;
}

}  // namespace

Timeline schedule(const StepCost& cost, const Setting& setting, const planner::Hardware& hardware,
                  bool exact) {
  const StagePricer pricer(cost, setting, hardware);
  Timeline even = pricer.total(evenEnds(cost, setting.stages));
  if (!exact || setting.stages == 1) return even;
  Timeline best = pricer.total(bestEnds(cost, setting.stages, pricer));
  return std::pair(best.excess, best.prediction.seconds) < std::pair(even.excess, even.prediction.seconds)
             ? best
             : even;
}

}  // namespace shardwright::model_search
