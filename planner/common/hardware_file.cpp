#include "planner/common/hardware_file.h"

#include "planner/common/file_kind.h"
#include "support/error.h"
#include "support/text.h"

namespace shardwright::planner {
namespace {

constexpr std::array<std::string_view, 2> kDeviceNames{"cuda", "cpu"};
constexpr int64_t kMostBytes = 1ULL << 50U;
constexpr size_t kMostCurves = 4096;

Json linkToJson(const Link& link) {
  return Json::object({{"latency", link.latency}, {"bandwidth", link.bandwidth}});
}

Link readLink(const Json& json) {
  return {json.at("latency").nonNegative(), json.at("bandwidth").positive()};
}

Curve readSamples(const Json& json) {
  Curve curve{.kind = static_cast<Collective>(json.at("kind").word(kCollectiveNames)),
              .group = {static_cast<int>(json.at("size").integer(2, kMostRanks))}};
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

}  // namespace

Hardware readMeasured(const Json& json) {
  Hardware hardware{.name = printable(json.at("name").text()),
                    .ranks = static_cast<int>(json.at("ranks").integer(0, kMostRanks)),
                    .ranksPerNode = json.at("ranks_per_node").count(kMostRanks),
                    .reservedBytes = json.at("reserved_bytes").integer(0, kMostBytes),
                    .memoryBandwidth = json.at("memory_bandwidth").positive(),
                    .kernelLatency = json.at("kernel_latency").nonNegative(),
                    .overlapSlowdown = json.at("overlap_slowdown").positive()};
  // The first profiles have neither key. Their profiler put "CPU" after a host's architecture.
  const Json* device = json.find("device");
  const Json* backend = json.find("backend");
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
    if (curves->items().size() > kMostCurves) curves->reject(cat("at most ", kMostCurves, " entries"));
    for (const Json& curve : curves->items()) hardware.curves.push_back(readSamples(curve));
  }
  return hardware;
}

Hardware hardwareFromJson(const Json& json) {
  requireFormat(json, FileKind::kHardware);
  Hardware hardware = readMeasured(json);
  hardware.halfFlops = json.at("half_flops").positive();
  hardware.singleFlops = json.at("single_flops").positive();
  hardware.attentionShare = json.at("attention_share").positive();
  hardware.inside = readLink(json.at("inside"));
  if (const Json* between = json.find("between")) hardware.between = readLink(*between);
  for (size_t i = 0; i < hardware.curves.size(); ++i) {
    Curve& curve = hardware.curves[i];
    const Link link = readLink(json.at("collectives").items()[i]);
    curve.fit = {link.latency, trafficShare(curve.kind, curve.group.size) / link.bandwidth};
  }
  return hardware;
}

Json hardwareToJson(const Hardware& hardware) {
  Json matmuls = Json::list();
  for (const MatmulSample& m : hardware.matmuls) {
    matmuls.push(Json::object(
        {{"element_bytes", m.elementBytes}, {"size", m.size}, {"seconds", m.seconds}, {"spread", m.spread}}));
  }
  Json curves = Json::list();
  for (const Curve& c : hardware.curves) {
    Json bytes = Json::list();
    Json seconds = Json::list();
    Json spread = Json::list();
    for (size_t i = 0; i < c.samples.size(); ++i) {
      bytes.push(c.samples[i].x);
      seconds.push(c.samples[i].y);
      spread.push(c.spreads[i]);
    }
    curves.push(Json::object({{"kind", kCollectiveNames[static_cast<int>(c.kind)]},
                              {"size", c.group.size},
                              {"stride", c.group.stride},
                              {"latency", c.fit.intercept},
                              {"bandwidth", trafficShare(c.kind, c.group.size) / c.fit.slope},
                              {"bytes", bytes},
                              {"seconds", seconds},
                              {"spread", spread}}));
  }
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
                    {"matmuls", matmuls},
                    {"collectives", curves}});
}

}  // namespace shardwright::planner
