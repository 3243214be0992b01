// Between Galvatron's profiles and the accurate model's inputs.

#include <algorithm>

#include "planner/common/hardware.h"
#include "planner/galvatron/formulas.h"

namespace shardwright::planner::galvatron {
namespace {

constexpr double kBytesPerSecond = 1000.0 * kMiB;  // in one MB/ms
constexpr double kBandwidthBuffer = 32.0 * kMiB;   // at which Galvatron states bandwidths

Timing timingOf(const Line& forwardMs) {
  const Line forward{std::max(0.0, forwardMs.intercept) / 1000, forwardMs.slope / 1000};
  return {forward, {2 * forward.intercept, 2 * forward.slope}};
}

// The table follows whole + split / degree.
TensorBytes savedBytes(const ByDegree& table) {
  const double all = table.at(1);
  int largest = 1;
  while (largest < kMostRanks && table.has(2 * largest)) largest *= 2;
  const double whole =
      largest == 1 ? 0 : std::clamp((largest * table.at(largest) - all) / (largest - 1), 0.0, all);
  return {whole * kMiB, (all - whole) * kMiB};
}

Curve timedCurve(Collective kind, int size, std::vector<Point> timings) {
  Curve curve{.kind = kind, .group = {size, 1}};
  std::ranges::sort(timings, {}, &Point::x);
  for (const Point& p : timings) {
    if (p.x > 0) curve.samples.push_back({p.x * kMiB, p.y / 1000});
  }
  curve.spreads.resize(curve.samples.size());
  curve.fit = fitCost(curve.samples);
  return curve;
}

// Galvatron counts an all-gather or a reduce-scatter as half an all-reduce.
void addReductions(Hardware& hardware, Curve curve) {
  hardware.curves.push_back(curve);
  for (Point& sample : curve.samples) sample.y /= 2;
  curve.fit = {curve.fit.intercept / 2, curve.fit.slope / 2};
  for (const Collective kind : {Collective::kAllGather, Collective::kReduceScatter})
    hardware.curves.emplace_back(curve).kind = kind;
}

}  // namespace

Model toModel(const Problem& problem) {
  const double tokens = problem.sequence;
  const double hidden = problem.hidden;
  const double inputBytes = tokens * hidden * problem.elementBytes();
  const auto parameters = [&](End end) { return problem.otherMemory(end).statesMb.at(1) * kMiB / 16; };
  const auto endOf = [&](std::string name, End end) {
    return LayerType{.name = std::move(name),
                     .parameters = parameters(end),
                     .saved = savedBytes(problem.otherMemory(end).activationMb),
                     .inputBytes = inputBytes};
  };
  const LayerMemory memory = problem.layerMemory();
  const double weights = memory.parameterMb * kMiB / 4;
  // The measured time is shared out by these shapes. The head count is unknown, so it limits no degree.
  const LayerType layer{.name = "layertype_0",
                        .parameters = weights,
                        .matmuls = {{tokens, hidden, 4 * hidden, weights / (4 * hidden * hidden)}},
                        .attentions = {{problem.hidden, problem.hidden, 1, tokens, tokens, 0.5}},
                        .saved = savedBytes(memory.activationMb),
                        .inputBytes = inputBytes,
                        .forwardSums = 2,
                        .backwardSums = 2,
                        .measured = timingOf(problem.layerForwardMs)};
  Model model{.name = "Galvatron profile",
              .precision = problem.flags.fp32 ? Precision::kFp32 : Precision::kBf16,
              .sequence = problem.sequence,
              .types = {layer},
              .layers = std::vector<int>(problem.layers),
              .embedding = endOf("embedding", End::kFirst),
              .head = endOf("head", End::kLast)};
  model.embedding.forwardSums = model.head.backwardSums = 1;
  // The lookup takes next to none of the time outside the layers.
  model.head.measured = timingOf(problem.otherForwardMs);
  const double shared = parameters(End::kFirst) + parameters(End::kLast) - parameters(End::kOnly);
  model.tiedParameters = std::clamp(shared, 0.0, std::min(parameters(End::kFirst), parameters(End::kLast)));
  return model;
}

Hardware toHardware(const Problem& problem) {
  Hardware hardware = preset("A100", "");
  hardware.name = "profiled GPU";
  hardware.ranks = problem.ranks();
  hardware.ranksPerNode = problem.gpusPerNode;
  hardware.memoryBytes = problem.memoryBytes;
  hardware.reservedBytes = static_cast<int64_t>(kContextMb) * kMiB;
  hardware.overlapSlowdown = problem.overlap;
  const auto usable = [&](int size, const std::vector<Point>& timings) {
    return size > 1 && problem.gpusPerNode % size == 0 && distinctX(timings) > 1;
  };
  for (const auto& [size, timings] : problem.allReduceMs) {
    if (usable(size, timings)) addReductions(hardware, timedCurve(Collective::kAllReduce, size, timings));
  }
  for (const auto& [size, timings] : problem.allToAllMs) {
    if (usable(size, timings)) hardware.curves.push_back(timedCurve(Collective::kAllToAll, size, timings));
  }
  for (const Json& entry : problem.allReduce.members()) {
    const auto numbers = numbersIn(entry.key(), "allreduce_size_", "_consec_");
    if (!numbers || (*numbers)[0] < 2 || hardware.ranks % (*numbers)[0] != 0) continue;
    const auto [size, adjacent] = *numbers;
    const double slope = trafficShare(Collective::kAllReduce, size) / (entry.positive() * kBytesPerSecond);
    addReductions(hardware, {.group = {size, adjacent != 0 ? 1 : hardware.ranks / size}, .fit = {0, slope}});
  }
  for (const int stages : divisors(hardware.ranks)) {
    const Json* entry = problem.pointToPoint.find(cat("pp_size_", stages));
    if (stages == 1 || entry == nullptr) continue;
    hardware.curves.push_back({.kind = Collective::kSend,
                               .group = {stages, hardware.ranks / stages},
                               .fit = {0, 1 / (entry->positive() * kBytesPerSecond)}});
  }
  if (hardware.ranks > 1) problem.allReduce.at(cat("allreduce_size_", hardware.ranks, "_consec_1"));
  fitLinks(hardware);
  return hardware;
}

std::map<std::string, Json> hardwareFiles(const Hardware& hardware) {
  const auto bandwidth = [&](Collective kind, Group group) {
    return trafficShare(kind, group.size) * kBandwidthBuffer /
           hardware.seconds(kind, group, kBandwidthBuffer) / kBytesPerSecond;
  };
  Json allReduce = Json::object();
  Json pointToPoint = Json::object();
  Json times = Json::object();
  for (const int size : divisors(hardware.ranks)) {
    if (size == 1) continue;
    const Group strided{size, hardware.ranks / size};
    allReduce.set(cat("allreduce_size_", size, "_consec_1"), bandwidth(Collective::kAllReduce, {size, 1}));
    if (size < hardware.ranks)
      allReduce.set(cat("allreduce_size_", size, "_consec_0"), bandwidth(Collective::kAllReduce, strided));
    pointToPoint.set(cat("pp_size_", size), bandwidth(Collective::kSend, strided));
    for (int mb = 1; mb <= 1024; mb *= 2) {
      const auto ms = [&](Collective kind) {
        return 1000 * hardware.seconds(kind, {size, 1}, 1.0 * mb * kMiB);
      };
      times.set(cat("allreduce_size_", size, "_", mb, "MB_time"), ms(Collective::kAllReduce));
      times.set(cat("all2all_size_", size, "_", mb, "MB_time"), ms(Collective::kAllToAll));
    }
  }
  const std::string cluster =
      cat(hardware.ranks / hardware.ranksPerNode, "nodes_", hardware.ranksPerNode, "gpus_per_node.json");
  return {{"allreduce_bandwidth_" + cluster, allReduce},
          {"p2p_bandwidth_" + cluster, pointToPoint},
          {"sp_time_" + cluster, times},
          {"overlap_coefficient.json", Json::object({{"overlap_coe", hardware.overlapSlowdown}})}};
}

}  // namespace shardwright::planner::galvatron
