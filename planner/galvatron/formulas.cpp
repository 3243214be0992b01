#include "planner/galvatron/formulas.h"

#include <algorithm>
#include <cmath>

namespace shardwright::planner::galvatron {
namespace {

// What the formulas for a layer and for the embedding share.
struct Setting {
  Setting(const Problem& problem, const Frame& frame, const Strategy& strategy)
      : problem(problem),
        frame(frame),
        strategy(strategy),
        group(strategy.replicas()),
        samples(frame.samples() / strategy.data),
        messageMb(1.0 * samples * problem.sequence * problem.hidden * problem.elementBytes() / kMiB) {}

  double msPerMb() const {
    if (group == 1) return 0;
    return 1 / problem.allReduce.at(cat("allreduce_size_", group, "_consec_", strategy.tensor > 1 ? 0 : 1))
                   .positive();
  }

  // One pass of a ring over the gradient group, for weights that take `mb` at 4 bytes each.
  double ringMs(double mb) const {
    return (group - 1.0) / group * mb * problem.elementBytes() / 4 * msPerMb();
  }

  double collectiveMs(const Timings& timings, std::string_view name) const {
    const auto found = timings.find(degree(strategy));
    if (found == timings.end() || found->second.size() < 2) {
      fail(problem.collectiveTimes.file(), ": the keys '", name, "_size_", degree(strategy),
           "_<m>MB_time' are missing. Profile that group size, or lower max_tp_deg.");
    }
    const auto exact = std::ranges::find(found->second, messageMb, &Point::x);
    return exact != found->second.end() ? exact->y : fitLine(found->second)(messageMb);
  }
  double allGatherMs() const { return collectiveMs(problem.allReduceMs, "allreduce") / 2; }
  double allToAllMs() const { return collectiveMs(problem.allToAllMs, "all2all"); }

  bool gathersWeights() const { return strategy.sharding == Sharding::kZero3 && strategy.data > 1; }

  double statesShare() const {
    if (strategy.sharding == Sharding::kNone || strategy.data == 1) return 1;
    const double q = 1.0 / group + 0.003;
    const bool zero3 = strategy.sharding == Sharding::kZero3;
    const double gradientShare = problem.flags.fp32 ? 0.25 : 0.125;  // and the weights' share, which is equal
    const auto keeping = [&](int whole) { return q + (1 - q) * gradientShare * whole; };
    if (frame.microBatches == 1) return keeping(zero3 ? 0 : 1);
    if (problem.flags.asyncGradReduce) return keeping(zero3 ? 1 : 2);
    return zero3 ? 1.25 * q : (problem.flags.fp32 ? 1 : 1.25) * keeping(1);
  }

  const Problem& problem;
  const Frame& frame;
  const Strategy& strategy;
  int group;
  int samples;
  double messageMb;
};

}  // namespace

int inFlight(const Frame& frame, int stage) {
  if (frame.stages == 1) return 1;
  return frame.schedule == Schedule::kGPipe ? frame.microBatches : frame.stages - stage;
}

Price layerPrice(const Problem& problem, const Frame& frame, const Strategy& strategy) {
  const Setting setting(problem, frame, strategy);
  const LayerMemory memory = problem.layerMemory();
  const bool recomputes = strategy.recompute == Recompute::kFull;
  const int t = degree(strategy);
  const double forward = problem.layerForwardMs(1.0 * setting.samples / t);
  const double passes = recomputes ? 1.5 : 1;
  const double weightsMb = memory.parameterMb / strategy.tensor;

  Price price;
  price.ms[Time::kCompute] = 3 * forward;
  price.ms[Time::kRecompute] = recomputes ? forward : 0;
  if (strategy.tensor > 1) price.ms[Time::kTensor] = 6 * passes * setting.allGatherMs();
  if (strategy.ulysses > 1) price.ms[Time::kSequence] = 4 * passes * setting.allToAllMs();
  if (setting.gathersWeights()) price.ms[Time::kData] = setting.ringMs(weightsMb);
  if (frame.stages > 1) {
    const double bandwidth = problem.pointToPoint.at(cat("pp_size_", frame.stages)).positive();
    price.ms[Time::kTransfer] = 2 * frame.stages * setting.messageMb / (bandwidth * problem.layers);
  }
  if (strategy.data > 1) {
    const double backward = (recomputes ? 3 : 2) * forward;
    const double reduce = 2 * setting.ringMs(weightsMb);
    price.syncMs = std::max(reduce, backward) - backward + (problem.overlap - 1) * std::min(reduce, backward);
  }
  const bool splitsInput = strategy.ulysses > 1 || problem.flags.sequenceParallel;
  price.statesMb = 4 * weightsMb * setting.statesShare();
  price.activationMb = setting.samples *
                       (recomputes ? memory.checkpointMb / (splitsInput ? t : 1) : memory.activationMb.at(t));
  return price;
}

std::optional<Price> embeddingPrice(const Problem& problem, const Frame& frame, const Strategy& strategy,
                                    int stage) {
  if (strategy.tensor > 1 && !problem.flags.sequenceParallel) return std::nullopt;
  if (stage > 0 && stage < frame.stages - 1) return Price{};
  const OtherMemory memory = problem.otherMemory(frame.stages == 1 ? End::kOnly
                                                 : stage == 0      ? End::kFirst
                                                                   : End::kLast);
  if (degree(strategy) > 1 &&
      !(memory.statesMb.has(strategy.tensor) && memory.activationMb.has(degree(strategy)))) {
    return std::nullopt;
  }
  const Setting setting(problem, frame, strategy);
  const double share = frame.stages == 1 ? 1 : 0.5;
  const double forward = share * problem.otherForwardMs(1.0 * setting.samples / degree(strategy));
  const double statesMb = memory.statesMb.at(strategy.tensor);
  const double gather = setting.gathersWeights() ? setting.ringMs(statesMb / 4) / 2 : 0;
  const auto beside = [&](double compute) {
    return std::max(gather, compute + gather * (1 - 1 / problem.overlap));
  };

  Price price;
  price.ms[Time::kCompute] = 3 * forward;
  price.ms[Time::kData] = (beside(forward) - forward) + (beside(2 * forward) - 2 * forward);
  if (strategy.tensor > 1) price.ms[Time::kTensor] = 2 * share * setting.allGatherMs();
  // Galvatron leaves the embedding out of a stage's time with synchronisation.
  price.syncMs = -price.ms.total();
  price.statesMb = statesMb * setting.statesShare();
  price.activationMb = memory.activationMb.at(degree(strategy)) * setting.samples;
  return price;
}

int64_t bufferMb(const Problem& problem, const Frame& frame, int largestDegree) {
  if (!problem.flags.sequenceParallel || !problem.flags.globalBuffer) return 0;
  const double mb = 1.0 * frame.samples() * largestDegree * frame.stages / problem.ranks() *
                    problem.sequence * problem.hidden * 2 / kMiB;
  return static_cast<int64_t>(problem.flags.fineGrained ? std::floor(mb) : std::ceil(mb));
}

int64_t budgetMb(int64_t memoryBytes) {
  const int64_t mb = memoryBytes / kMiB;
  return mb > 20 * int64_t{1024} ? mb - mb / 5 : mb;
}

double lineWeight(int line, const Frame& frame, int stage) {
  if (line == 0) return stage == frame.stages - 1 ? frame.microBatches : 1;
  if (line == 1) return stage == 0 ? frame.microBatches : 0;
  return stage == 0 ? frame.microBatches + 1 - frame.stages : 1;
}

double stepMs(const Frame& frame, std::span<const StageTime> stages) {
  std::array<double, kPipelineLines> lines{};
  double earlier = 0;
  double exposed = 0;
  for (int stage = 0; stage < frame.stages; ++stage) {
    for (int line = 0; line < kPipelineLines; ++line)
      lines[line] += lineWeight(line, frame, stage) * stages[stage].work;
    exposed = std::max(exposed, stages[stage].sync - earlier);
    earlier += stages[stage].work;
  }
  return std::ranges::max(lines) + exposed;
}

}  // namespace shardwright::planner::galvatron
