// What each operator costs in a training step, from the profiler's readings of its networks.
#include "planner/common/hardware.h"
#include "planner/common/training.h"

namespace shardwright::planner {
namespace {

// A fit by relative error runs below scattered samples, but a step's time is their sum.
Line fitWithTheirTotal(const std::vector<Point>& samples) {
  double measured = 0, ideal = 0;
  for (const Point& sample : samples) {
    measured += sample.y;
    ideal += sample.x;
  }
  const auto count = static_cast<double>(samples.size());
  if (ideal == 0) return {measured / count, 0};
  const double latency = std::min(fitCost(samples).intercept, measured / count);
  return {latency, (measured - count * latency) / ideal};
}

}  // namespace

void fitOperators(Hardware& hardware, const Json& networks) {
  std::map<std::string, std::vector<Point>> samples;
  std::vector<Point> streaming;
  for (const Json& network : networks.items()) {
    const std::vector<Json>&calls = network.at("calls").items(), &times = network.at("call_seconds").items();
    // Watching slows a call, and misses what happens between the calls. So they share out the unwatched step.
    double watched = 0;
    for (const Json& time : times) watched += time.positive();
    const double scale = network.at("step_seconds").positive() / watched;
    for (size_t k = 0; k < calls.size(); ++k) {
      const Json& call = calls[k];
      const Effort effort{call.at("bytes").nonNegative(), call.at("flops").nonNegative(),
                          call.at("element_bytes").count(16), call.at("attends").flag()};
      const Point sample{hardware.idealSeconds(effort), times.at(k).positive() * scale};
      const std::string name = call.at("name").text();
      samples[name].push_back(sample);
      if (effort.flops == 0 && name != kAnyView) streaming.push_back(sample);
    }
    constexpr double kElementBytes = 4;
    const double moved =
        network.at("parameter_bytes").positive() / kElementBytes * Optimizer().updateBytes(kElementBytes);
    samples[std::string(kUpdate)].push_back(
        {hardware.idealSeconds({moved}), network.at("update_seconds").positive()});
  }
  const double latency = fitCost(streaming).intercept;
  std::vector<double> slowdowns;
  for (const auto& [name, own] : samples) {
    // Where all calls were tiny, their times say nothing of large ones.
    const bool grows = std::ranges::max(own, {}, &Point::x).x > latency;
    if (grows || name == kAnyView) hardware.operators[name] = fitWithTheirTotal(own);
    if (grows) slowdowns.push_back(hardware.operators[name].slope);
  }
  // The median, since the few operators with much arithmetic should not price all the unknown ones.
  std::ranges::sort(slowdowns);
  hardware.operators[std::string(kOtherOperators)] = {
      latency, slowdowns.empty() ? 1 : slowdowns[slowdowns.size() / 2]};
}

}  // namespace shardwright::planner
