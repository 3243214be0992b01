#include "planner/common/hardware.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace shardwright::planner {
namespace {

// Latency is paid once per level of a tree.
double steps(Collective kind, int size) {
  if (kind == Collective::kSend) return 1;
  return (kind == Collective::kAllReduce ? 2 : 1) * std::log2(size);
}

double overLinks(const Hardware& hardware, Collective kind, Group group, double bytes) {
  const int local = hardware.together(group);
  const double sent = trafficShare(kind, group.size) * bytes;
  const double inside = sent / hardware.inside.bandwidth;
  if (local == group.size) return steps(kind, group.size) * hardware.inside.latency + inside;
  // A ring leaves each node over one link for each member there. Other patterns use only the rank's own.
  double outside = sent / local;
  if (kind == Collective::kAllToAll) outside = bytes * (group.size - local) / group.size;
  if (kind == Collective::kSend) outside = bytes;
  return steps(kind, group.size) * hardware.between.latency +
         std::max(inside, outside / hardware.between.bandwidth);
}

// The curve whose layout is most like the group's. One inside a node never stands for one across nodes.
const Curve* nearestCurve(const Hardware& hardware, Collective kind, Group group) {
  const int local = hardware.together(group);
  const auto apart = [](int a, int b) { return std::max(1.0 * a / b, 1.0 * b / a); };
  const Curve* nearest = nullptr;
  std::array<double, 3> least{};
  for (const Curve& curve : hardware.curves) {
    if (curve.kind != kind) continue;
    const int curveLocal = hardware.together(curve.group);
    if ((curveLocal == curve.group.size) != (local == group.size)) continue;
    const std::array distance{apart(curveLocal, local), apart(curve.group.size, group.size),
                              apart(curve.group.stride, group.stride)};
    if (nearest != nullptr && distance >= least) continue;
    nearest = &curve;
    least = distance;
  }
  return nearest;
}

// For a CPU whose operators were not timed: those that are far from the ideal in a profile of an AMD EPYC.
Line untimedOnHost(std::string_view name, double launch) {
  static const std::map<std::string_view, double> slowdowns{{"_log_softmax", 3},
                                                            {"_log_softmax_backward_data", 2},
                                                            {"_softmax", 3},
                                                            {"bernoulli_", 20},
                                                            {"gelu", 2},
                                                            {"gelu_backward", 2},
                                                            {"max_pool2d_with_indices", 25},
                                                            {"native_batch_norm", 5},
                                                            {"silu", 2},
                                                            {"silu_backward", 2},
                                                            {"tanh", 8}};
  const auto found = slowdowns.find(name);
  const double launches = name == kAnyView ? 2.5 : name == kUpdate ? 40 : 5;
  return {launches * launch, found == slowdowns.end() ? 1 : found->second};
}

}  // namespace

double Curve::seconds(double bytes) const {
  if (samples.empty()) return fit(bytes);
  const auto above = std::ranges::lower_bound(samples, bytes, {}, &Point::x);
  if (above == samples.begin()) return above->y * fit(bytes) / fit(above->x);
  const Point below = *std::prev(above);
  if (above == samples.end()) return below.y * fit(bytes) / fit(below.x);
  return std::lerp(below.y, above->y, (bytes - below.x) / (above->x - below.x));
}

double trafficShare(Collective kind, int size) {
  if (kind == Collective::kSend) return 1;
  return (kind == Collective::kAllReduce ? 2.0 : 1.0) * (size - 1) / size;
}

Hardware Hardware::forRanks(int count) const {
  if (count > ranksPerNode && between.bandwidth == 0) {
    fail("the hardware profile covers one node of ", ranksPerNode, " ranks, but the job has ", count,
         ". Profile two or more nodes, or add \"between\": {\"latency\": SECONDS, \"bandwidth\": "
         "BYTES_PER_SECOND} to it.");
  }
  Hardware part = *this;
  if (count <= ranksPerNode) {
    std::erase_if(part.curves, [&](const Curve& c) { return together(c.group) < c.group.size; });
    part.oneNode = true;
  }
  return part;
}

int Hardware::together(Group group) const {
  const int span = group.size * group.stride;
  if (oneNode || (span <= ranksPerNode && ranksPerNode % span == 0)) return group.size;
  if (group.stride >= ranksPerNode) return 1;
  // Groups start at multiples of their span, so some group has only this many ranks on one of its nodes.
  return std::max(1, std::gcd(span, ranksPerNode) / group.stride);
}

double Hardware::seconds(Collective kind, Group group, double bytes) const {
  if (group.size == 1 || bytes <= 0) return 0;
  const Curve* curve = nearestCurve(*this, kind, group);
  if (curve == nullptr) return overLinks(*this, kind, group, bytes);
  const double scale = trafficShare(kind, group.size) / trafficShare(kind, curve->group.size);
  const double moreSteps = steps(kind, group.size) / steps(kind, curve->group.size) - 1;
  const double near = curve->seconds(bytes * scale);
  return near + moreSteps * std::min(near, curve->fit.intercept);
}

double Hardware::exposed(double communication, double computation) const {
  const double shared = std::min(communication, computation);
  // Past a slowdown of 2, taking turns is faster than overlapping.
  return communication - shared + (std::min(overlapSlowdown, 2.0) - 1) * shared;
}

double Hardware::matmulSeconds(double rows, double inner, double columns, int elementBytes) const {
  const double bytes = (rows * inner + inner * columns + rows * columns) * elementBytes;
  return kernelLatency + idealSeconds({bytes, 2 * rows * inner * columns, elementBytes});
}

double Hardware::idealSeconds(const Effort& effort) const {
  return effort.bytes / memoryBandwidth +
         effort.flops / flops(effort.elementBytes) / (effort.attends ? attentionShare : 1);
}

double Hardware::operatorSeconds(std::string_view name, const Effort& effort) const {
  const std::string_view similar = effort.flops > 0 ? "mm" : kOtherOperators;
  for (const std::string_view key : {name, similar})
    if (const auto found = operators.find(key); found != operators.end())
      return found->second(idealSeconds(effort));
  if (onHost) return untimedOnHost(name, kernelLatency)(idealSeconds(effort));
  return (name == kAnyView || name == kUpdate ? 0 : kernelLatency) + idealSeconds(effort);
}

std::string summarize(const Hardware& hardware, int ranks) {
  return cat("Hardware  ", ranks, " x ", hardware.name, ", ", std::min(ranks, hardware.ranksPerNode),
             " per node, ", formatBytes(1.0 * hardware.memoryBytes), " each\n");
}

}  // namespace shardwright::planner
