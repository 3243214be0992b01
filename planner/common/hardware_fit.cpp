#include "planner/common/hardware_fit.h"

#include <algorithm>
#include <cmath>

#include "planner/common/hardware_file.h"
#include "support/error.h"

namespace shardwright::planner {
namespace {

// The rate at which Hardware::matmulSeconds gives the samples' total time.
double fitRate(const Hardware& hardware, int elementBytes) {
  double flops = 0;
  double seconds = 0;
  for (const MatmulSample& m : hardware.matmuls) {
    if (m.elementBytes != elementBytes) continue;
    const double moving = 3.0 * m.size * m.size * elementBytes / hardware.memoryBandwidth;
    flops += 2 * std::pow(m.size, 3);
    seconds += std::max(m.seconds / 2, m.seconds - hardware.kernelLatency - moving);
  }
  if (seconds == 0) fail("the profiler timed no matrix product of ", elementBytes, "-byte elements.");
  return flops / seconds;
}

}  // namespace

void fitLinks(Hardware& hardware) {
  int widest = 0;
  int loneliest = kMostRanks;
  for (const Curve& c : hardware.curves) {
    if (c.kind != Collective::kAllReduce) continue;
    const int local = hardware.together(c.group);
    const Link link{c.fit.intercept / (2 * std::log2(c.group.size)),
                    trafficShare(c.kind, c.group.size) / c.fit.slope};
    if (local == c.group.size && local > widest) {
      widest = local;
      hardware.inside = link;
    } else if (local < c.group.size && local < loneliest) {
      loneliest = local;
      hardware.between = {link.latency, link.bandwidth / local};
    }
  }
  if (widest == 0) hardware.inside = {hardware.kernelLatency, hardware.memoryBandwidth};
}

Hardware fitHardware(const Json& readings) {
  Hardware hardware = readMeasured(readings);
  hardware.halfFlops = fitRate(hardware, 2);
  hardware.singleFlops = fitRate(hardware, 4);
  const Json& attention = readings.at("attention");
  const double rate = attention.at("flops").positive() / attention.at("seconds").positive();
  hardware.attentionShare = rate / hardware.flops(attention.at("element_bytes").count(8));
  for (Curve& curve : hardware.curves) curve.fit = fitCost(curve.samples);
  fitLinks(hardware);
  return hardware;
}

}  // namespace shardwright::planner
