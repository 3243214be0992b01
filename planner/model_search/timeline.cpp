#include "planner/model_search/timeline.h"

#include <algorithm>
#include <functional>
#include <map>
#include <utility>

#include "planner/common/division.h"
#include "plugin/layout/backend.h"
#include "plugin/offload/pools.h"

namespace shardwright::model_search {
namespace {

// What 16 lanes of PCIe 4 carry in each direction.
constexpr double kHostBytesPerSecond = 25e9;

// Of all the stages on one rank.
struct StageCost {
  Prediction memory;
  double load = 0, excess = 0;
  int recomputed = 0;
  /// For a micro-batch: in all, in forward, and for the weights' gradients that can wait.
  double micro = 0, forward = 0, weights = 0;
};

/// The segments of each stage on a rank: the first, and the one after the last.
using SegmentRanges = std::vector<std::pair<int, int>>;

class StagePricer {
 public:
  StagePricer(const StepCost& cost, const Setting& setting, const planner::Hardware& hardware)
      : cost_(cost), setting_(setting), pipeline_(setting.pipeline), hardware_(hardware) {}

  StageCost best(int rank, const SegmentRanges& ranges) const {
    Segments own;
    for (const auto& [begin, end] : ranges)
      for (int s = begin; s < end; ++s) own.push_back(&cost_.segments[s]);
    const auto blocks = static_cast<int>(std::ranges::count_if(own, &SegmentCost::isBlock));
    StageCost least = price(rank, ranges, own, setting_.recompute.value_or(false) ? blocks : 0);
    if (setting_.recompute || least.memory.peak <= setting_.memory) return least;
    // The peak need not fall with each block: a block that is recomputed needs its memory again, later.
    for (int count = 1; count <= blocks; ++count) {
      const StageCost other = price(rank, ranges, own, count);
      if (other.memory.peak < least.memory.peak) least = other;
      if (other.memory.peak <= setting_.memory) break;
    }
    return least;
  }

  Timeline total(const std::vector<int>& ends) const {
    Timeline timeline{.ends = ends};
    std::vector<SegmentRanges> ranges(pipeline_.stages);
    for (int stage = 0; stage < std::ssize(ends); ++stage) {
      SegmentRanges& own = ranges[rankOfStage(stage, pipeline_.stages, setting_.zeroBubble)];
      const int begin = stage == 0 ? 0 : ends[stage - 1];
      // Neighbours on one rank send each other nothing.
      if (own.empty() || own.back().second != begin) own.emplace_back(begin, begin);
      own.back().second = ends[stage];
    }
    std::vector<StageCost> ranks;
    double traffic = 0;
    for (int rank = 0; rank < pipeline_.stages; ++rank) {
      const StageCost& own = ranks.emplace_back(best(rank, ranges[rank]));
      if (own.memory.peak > timeline.prediction.peak) timeline.prediction = own.memory;
      timeline.excess = std::max(timeline.excess, own.excess);
      timeline.mostParameters = std::max(timeline.mostParameters, own.memory.parameters);
      timeline.recomputed.push_back(own.recomputed);
      traffic = std::max(traffic, own.memory.traffic);
    }
    timeline.prediction.seconds =
        defers()
            ? secondsWithoutBubbles(ranks)
            : pipeline_.stepSeconds(planner::mapped(ranks, [](const StageCost& own) { return own.load; }));
    timeline.prediction.traffic = traffic;
    return timeline;
  }

 private:
  using Segments = std::vector<const SegmentCost*>;

  // A bound on the bytes of as many parameters' pieces as the pool keeps on the accelerator.
  double mostInWindow(Segments segments, offload::Pool pool) const {
    segments.push_back(&cost_.shared);
    std::ranges::sort(segments, std::greater(), &SegmentCost::largestPiece);
    auto left = static_cast<double>(offload::windowOf(pool).size() + offload::kMostDepartures);
    double bytes = 0;
    for (const SegmentCost* segment : segments) {
      const double own = std::min(segment->parameters, left * segment->largestPiece);
      bytes += own;
      left -= own > 0 ? own / segment->largestPiece : 0;
    }
    return bytes;
  }

  bool defers() const { return setting_.zeroBubble != ZeroBubble::None && pipeline_.stages > 1; }

  // A rank waits for the others' first forward pass and their last backward pass. The weights' gradients
  // shorten that pass, and fill the wait too. With few micro-batches, the way of the first through all stages
  // and back decides.
  double secondsWithoutBubbles(const std::vector<StageCost>& ranks) const {
    const double chunks = pipeline_.interleave;
    const auto wait = [&](const StageCost& own) {
      const double unfilled = own.micro - 2 * own.weights;
      return std::max(own.forward / chunks,
                      setting_.zeroBubble == ZeroBubble::V ? unfilled - own.forward : unfilled / chunks);
    };
    double waits = 0, way = 0, seconds = 0;
    for (const StageCost& own : ranks) {
      waits += wait(own);
      way += own.micro - own.weights;
    }
    for (const StageCost& own : ranks) {
      const double once = own.load - pipeline_.slots() * own.micro;
      const double busy = pipeline_.microBatches * own.micro + waits - wait(own);
      const double idle = way + (own.weights + (pipeline_.microBatches - 1) * own.micro) / chunks;
      seconds = std::max(seconds, once + (pipeline_.microBatches < pipeline_.stages ? idle : busy));
    }
    return seconds;
  }

  StageCost price(int rank, const SegmentRanges& ranges, const Segments& segments, int recomputed) const {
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
    double weightBytes = 0;
    for (const SegmentCost* segment : segments) {
      const SegmentCost& own = *segment;
      const bool drops = own.isBlock && blocks++ < recomputed;
      run(own.forward, drops ? own.outputBytes : own.forward.growth);
      result.weights += drops ? 0 : std::min(own.weightSeconds, own.backward.seconds);
      weightBytes += drops ? 0 : own.weightBytes;
      memory.parameters += own.parameters;
      memory.gradients += own.gradients;
      largest = std::max(largest, own.largest);
      once.seconds += own.once.seconds;
      once.background += own.once.background;
      once.traffic += own.once.traffic;
    }
    const double saved = level;
    result.forward = micro.seconds;
    const bool accumulates = pipeline_.microBatches > 1;
    for (size_t s = segments.size(); s-- > 0;) {
      const SegmentCost& own = *segments[s];
      if (own.isBlock && --blocks < recomputed) run(own.forward, own.forward.growth - own.outputBytes);
      run(own.backward, own.backward.growth - (accumulates ? own.gradientGrowth : 0));
      backwardSeconds += own.backward.seconds;
      // A bucket's buffer is made while its members still have their own.
      bucket += own.pendingGradients;
      if (bucket < kBucketBytes && s > 0) continue;
      peak = std::max(peak, level + std::min(bucket, static_cast<double>(kBucketBytes) + largest));
      bucket = std::fmod(bucket, kBucketBytes);
    }

    const double held =
        defers() ? std::min(pipeline_.stages, pipeline_.microBatches) : pipeline_.inFlight(rank);
    // A pass whose weights' gradients wait keeps its activations, and the gradients of its products too.
    if (defers()) peak += weightBytes * std::min(held, (rank + 1.0) / pipeline_.interleave);
    // In backward: a block's copies and the next one's, and its whole gradients and the last one's. What lies
    // around the blocks keeps its copies and gradients throughout.
    double block = 0, around = cost_.shared.bundled;
    for (const SegmentCost* segment : segments)
      segment->isBlock ? block = std::max(block, segment->bundled) : around += segment->bundled;
    peak += 4 * block + 2 * around;
    peak += (held - 1) * saved + (accumulates ? memory.gradients : 0);
    for (const auto& [begin, end] : ranges) {
      for (const int edge : {begin, end}) {
        if (edge == 0 || edge == std::ssize(cost_.segments)) continue;
        const double bytes = cost_.segments[edge - 1].sentBytes;
        micro.seconds += hardware_.seconds(planner::Collective::kSend, setting_.pipelineGroup, bytes);
        micro.traffic += bytes;
        peak += bytes * held;
      }
    }
    once.seconds +=
        hardware_.seconds(planner::Collective::kAllReduce, setting_.pipelineGroup, cost_.shared.gradients);
    once.traffic +=
        planner::trafficShare(planner::Collective::kAllReduce, pipeline_.stages) * cost_.shared.gradients;

    memory.optimizer = setting_.optimizerShare * memory.gradients;
    if (setting_.offloadsOptimizer) {
      once.seconds += memory.optimizer / kHostBytesPerSecond;
      memory.optimizer = std::min(memory.optimizer, std::max(setting_.optimizerShare / 2, 1.0) *
                                                        mostInWindow(segments, offload::Pool::Optimizer));
    }
    if (setting_.offloadsParameters) {
      // Forward and backward each fetch them beside their own work. The update fetches them and the
      // gradients.
      micro.seconds = std::max(micro.seconds, 2 * memory.parameters / kHostBytesPerSecond);
      once.seconds += (memory.parameters + memory.gradients) / kHostBytesPerSecond;
      memory.parameters = mostInWindow(segments, offload::Pool::Parameters);
    }
    peak = std::max(peak, memory.gradients + setting_.optimizerShare * largest) +
           cost_.inputBytes * pipeline_.microBatches;
    memory.peak = memory.parameters + memory.optimizer + peak;
    memory.activations = peak - memory.gradients;
    memory.traffic = pipeline_.microBatches * micro.traffic + once.traffic;
    result.micro = micro.seconds + hardware_.exposed(micro.background, micro.seconds);
    result.load = pipeline_.load(
        result.micro,
        once.seconds + hardware_.exposed(once.background, std::max(0.0, backwardSeconds - micro.background)));
    result.excess = std::max(0.0, memory.peak - setting_.memory) +
                    std::max(0.0, memory.parameters - setting_.parameterMemory);
    return result;
  }

  const StepCost& cost_;
  const Setting& setting_;
  const planner::Pipeline& pipeline_;
  const planner::Hardware& hardware_;
};

// Divides the segments, where they can be cut, by a price for the segments from `begin` to `end` on a stage.
class SegmentDivider : planner::StageCosts {
 public:
  using Price = std::function<double(int stage, int begin, int end)>;

  SegmentDivider(const StepCost& cost, int stages) : stages_(stages) {
    for (int s = 1; s <= std::ssize(cost.segments); ++s)
      if (cost.segments[s - 1].canCut || s == std::ssize(cost.segments)) cuts_.push_back(s);
  }

  // With a `limit`, some division must cost less, and no stage may get cheaper as it grows.
  std::vector<int> ends(Price price, double slowestWeight, double sumWeight, double limit = INFINITY) {
    price_ = std::move(price);
    grows_ = std::isfinite(limit);
    const int parts = static_cast<int>(cuts_.size()) - 1;
    std::vector<int> found =
        planner::divide({parts, stages_, 1, parts, slowestWeight, sumWeight}, *this, limit).value().counts;
    int cut = 0;
    for (int& count : found) count = cuts_[cut += count];
    return found;
  }

  // By the time of the passes alone, which is cheap enough for each candidate of a search.
  std::vector<int> evenEnds(const StepCost& cost) {
    std::vector<double> before{0};
    for (const SegmentCost& own : cost.segments)
      before.push_back(before.back() + own.forward.seconds + own.backward.seconds);
    double longest = 0;
    for (size_t c = 1; c < cuts_.size(); ++c)
      longest = std::max(longest, before[cuts_[c]] - before[cuts_[c - 1]]);
    // Filling the stages in turn overshoots the mean by no more than one part.
    const double limit = std::nextafter(1.001 * (before.back() / stages_ + longest), INFINITY);
    return ends([&](int, int begin, int end) { return before[end] - before[begin]; }, 1, 0, limit);
  }

  // Shifts a cut, or a run of cuts, to the next place for as long as that helps.
  Timeline improved(const StagePricer& pricer, Timeline best) const {
    const auto badness = [](const Timeline& own) { return std::pair(own.excess, own.prediction.seconds); };
    for (bool moved = true; std::exchange(moved, false);) {
      for (int first = 0; first + 1 < stages_; ++first) {
        for (const int shift : {-1, 1}) {
          std::vector<int> ends = best.ends;
          for (int last = first; last + 1 < stages_; ++last) {
            ends[last] = *(std::ranges::find(cuts_, ends[last]) + shift);
            if (ends[0] == 0 || std::ranges::adjacent_find(ends) != ends.end()) continue;
            if (Timeline other = pricer.total(ends); badness(other) < badness(best)) {
              best = std::move(other);
              moved = true;
            }
          }
        }
      }
    }
    return best;
  }

 private:
  double floor(int stage, int first, int count) override { return grows_ ? known(stage, first, count) : 0; }
  double known(int stage, int first, int count) override {
    return price_(stage, cuts_[first], cuts_[first + count]);
  }

  int stages_;
  std::vector<int> cuts_{0};
  Price price_;
  bool grows_ = false;
};

}  // namespace

Timeline schedule(const StepCost& cost, const Setting& setting, const planner::Hardware& hardware,
                  bool exact) {
  const StagePricer pricer(cost, setting, hardware);
  const planner::Pipeline& pipeline = setting.pipeline;
  if (pipeline.stages == 1) return pricer.total({static_cast<int>(cost.segments.size())});
  SegmentDivider divider(cost, pipeline.stages * pipeline.interleave);
  if (!exact) return pricer.total(divider.evenEnds(cost));
  if (pipeline.interleave > 1) return divider.improved(pricer, pricer.total(divider.evenEnds(cost)));

  std::map<std::array<int, 3>, StageCost> priced;
  const auto stageCost = [&](int stage, int begin, int end) -> const StageCost& {
    const auto [entry, fresh] = priced.try_emplace({stage, begin, end});
    if (fresh) entry->second = pricer.best(stage, {{begin, end}});
    return entry->second;
  };
  const auto excess = [&](int stage, int begin, int end) { return stageCost(stage, begin, end).excess; };
  const double leastExcess = pricer.total(divider.ends(excess, 1, 0)).excess;
  const auto load = [&](int stage, int begin, int end) {
    const StageCost& own = stageCost(stage, begin, end);
    return own.excess > leastExcess ? planner::kInfinity : own.load;
  };
  // With one micro-batch the stages take turns and all divisions tie. The evenest then needs the least
  // memory.
  const double slowestWeight = std::max(pipeline.slowestWeight(), 1e-3);
  return pricer.total(divider.ends(load, slowestWeight, pipeline.sumWeight()));
}

}  // namespace shardwright::model_search
