// The hardware profile: its file, and the fit of its rates to the profiler's readings.
#include <algorithm>
#include <cmath>

#include "planner/common/file_kind.h"
#include "planner/common/hardware.h"

namespace shardwright::planner {
namespace {

constexpr std::array<std::string_view, 2> kDeviceNames{"cuda", "cpu"};
constexpr int64_t kMostBytes = 1ULL << 50U;
constexpr size_t kMostCurves = 4096, kMostTimed = 4096;

Json linkToJson(const Link& link) {
  return Json::object({{"latency", link.latency}, {"bandwidth", link.bandwidth}});
}

Json matmulToJson(const MatmulSample& m) {
  return Json::object(
      {{"element_bytes", m.elementBytes}, {"size", m.size}, {"seconds", m.seconds}, {"spread", m.spread}});
}

Json curveToJson(const Curve& c) {
  return Json::object({{"kind", kCollectiveNames[static_cast<int>(c.kind)]},
                       {"size", c.group.size},
                       {"stride", c.group.stride},
                       {"latency", c.fit.intercept},
                       {"bandwidth", c.bandwidth()},
                       {"bytes", Json::list(c.samples, &Point::x)},
                       {"seconds", Json::list(c.samples, &Point::y)},
                       {"spread", Json::list(c.spreads)}});
}

Json operatorToJson(const std::pair<const std::string, Line>& entry) {
  const auto& [name, line] = entry;
  return Json::object({{"name", name}, {"latency", line.intercept}, {"slowdown", line.slope}});
}

Link readLink(const Json& json) {
  return {json.at("latency").nonNegative(), json.at("bandwidth").positive()};
}

Curve readSamples(const Json& json) {
  Curve curve{.kind = json.at("kind").word<Collective>(kCollectiveNames),
              .group = {json.at("size").count(kMostRanks, 2)}};
  curve.group.stride = json.at("stride").count(kMostRanks / curve.group.size);
  if (json.findAny({"bytes", "seconds"}) == nullptr) return curve;
  const std::vector<Json>& bytes = json.at("bytes").items();
  for (const std::string_view key : {"seconds", "spread"}) {
    if (json.at(key).items().size() != bytes.size()) json.at(key).reject("as many entries as 'bytes' has");
  }
  for (size_t i = 0; i < bytes.size(); ++i) {
    if (i > 0 && bytes[i].positive() <= curve.samples.back().x)
      bytes[i].reject("more than the size before it");
    curve.samples.push_back({bytes[i].positive(), json.at("seconds").items()[i].positive()});
    curve.spreads.push_back(json.at("spread").items()[i].nonNegative());
  }
  return curve;
}

// All that is measured rather than fitted.
Hardware readMeasured(const Json& json) {
  json.refuseMisspelt({"device", "backend", "between", "matmuls", "operators", "collectives"});
  // The first profiles have no device or backend. Their profiler put "CPU" after a host's architecture.
  const Json* device = json.find("device");
  const Json* backend = json.find("backend");
  const Json* name = device != nullptr ? json.find("name") : &json.at("name");
  Hardware hardware{.name = name != nullptr ? printable(name->text()) : "unnamed device",
                    .ranks = json.at("ranks").count(kMostRanks, 0),
                    .ranksPerNode = json.at("ranks_per_node").count(kMostRanks),
                    .reservedBytes = json.at("reserved_bytes").integer(0, kMostBytes),
                    .memoryBandwidth = json.at("memory_bandwidth").positive(),
                    .kernelLatency = json.at("kernel_latency").nonNegative(),
                    .overlapSlowdown = json.at("overlap_slowdown").positive()};
  hardware.onHost = device != nullptr ? device->word(kDeviceNames) == 1 : hardware.name.ends_with("CPU");
  hardware.backendName = backend != nullptr ? lower(trim(backend->text()))
                         : hardware.onHost  ? "gloo"
                                            : "nccl";
  const Json& memory = json.at("memory_bytes");
  const bool hasUnit = memory.isText() && !parseNumber(memory.text());
  hardware.memoryBytes = hasUnit ? parseBytes(memory.text(), memory.where()) : memory.integer(1, kMostBytes);
  if (hardware.overlapSlowdown < 1) json.at("overlap_slowdown").reject("a slowdown of at least 1");
  if (const Json* matmuls = json.find("matmuls")) {
    for (const Json& m : matmuls->items()) {
      hardware.matmuls.push_back({m.at("element_bytes").count(8), m.at("size").count(kMostWidth),
                                  m.at("seconds").positive(), m.at("spread").nonNegative()});
    }
  }
  if (const Json* curves = json.find("collectives")) {
    for (const Json& curve : curves->items(kMostCurves)) hardware.curves.push_back(readSamples(curve));
  }
  return hardware;
}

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

Hardware hardwareFromJson(const Json& json) {
  requireFormat(json, FileKind::kHardware);
  Hardware hardware = readMeasured(json);
  hardware.halfFlops = json.at("half_flops").positive();
  hardware.singleFlops = json.at("single_flops").positive();
  hardware.attentionShare = json.at("attention_share").positive();
  hardware.inside = readLink(json.at("inside"));
  if (const Json* between = json.find("between")) hardware.between = readLink(*between);
  if (const Json* operators = json.find("operators")) {
    for (const Json& own : operators->items(kMostTimed))
      hardware.operators[lower(trim(own.at("name").text()))] = {own.at("latency").nonNegative(),
                                                                own.at("slowdown").nonNegative()};
  }
  for (size_t i = 0; i < hardware.curves.size(); ++i) {
    Curve& curve = hardware.curves[i];
    const Link link = readLink(json.at("collectives").items()[i]);
    curve.fit = {link.latency, trafficShare(curve.kind, curve.group.size) / link.bandwidth};
  }
  return hardware;
}

Json hardwareToJson(const Hardware& hardware) {
  return startFile(FileKind::kHardware,
                   {{"name", hardware.name},
                    {"device", kDeviceNames[hardware.onHost ? 1 : 0]},
                    {"backend", hardware.backendName},
                    {"ranks", hardware.ranks},
                    {"ranks_per_node", hardware.ranksPerNode},
                    {"memory_bytes", hardware.memoryBytes},
                    {"reserved_bytes", hardware.reservedBytes},
                    {"half_flops", hardware.halfFlops},
                    {"single_flops", hardware.singleFlops},
                    {"attention_share", hardware.attentionShare},
                    {"memory_bandwidth", hardware.memoryBandwidth},
                    {"kernel_latency", hardware.kernelLatency},
                    {"overlap_slowdown", hardware.overlapSlowdown},
                    {"inside", linkToJson(hardware.inside)},
                    {"between", hardware.between.bandwidth > 0 ? linkToJson(hardware.between) : Json()},
                    {"matmuls", Json::list(hardware.matmuls, matmulToJson)},
                    {"operators", Json::list(hardware.operators, operatorToJson)},
                    {"collectives", Json::list(hardware.curves, curveToJson)}});
}

void fitLinks(Hardware& hardware) {
  int widest = 0;
  int loneliest = kMostRanks;
  for (const Curve& c : hardware.curves) {
    if (c.kind != Collective::kAllReduce) continue;
    const int local = hardware.together(c.group);
    const Link link{c.fit.intercept / (2 * std::log2(c.group.size)), c.bandwidth()};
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
  if (const Json* networks = readings.find("networks")) fitOperators(hardware, *networks);
  return hardware;
}

}  // namespace shardwright::planner
