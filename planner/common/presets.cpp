#include "planner/common/hardware.h"

namespace shardwright::planner {
namespace {

// Each rate is the data sheet's figure times the share of it that training sustains.
// docs/internals/cost-model.md says where the shares come from.
constexpr double kMemoryShare = 0.73;
constexpr double kNetworkShare = 0.6;

// An SXM node of 8 GPUs, each with its own network adapter.
Hardware node(std::string name, int gibibytes, double memoryBandwidth, double nvLink, double network) {
  return {.name = std::move(name),
          .ranksPerNode = 8,
          .memoryBytes = gibibytes * kGiB,
          .reservedBytes = 4 * kGiB,
          .memoryBandwidth = memoryBandwidth * kMemoryShare,
          .kernelLatency = 5e-6,
          .overlapSlowdown = 1.12,
          .inside = {5e-6, nvLink},
          .between = {10e-6, network * kNetworkShare}};
}

Hardware a100(int gibibytes, double memoryBandwidth) {
  Hardware gpu = node(cat("A100-", gibibytes, "GB"), gibibytes, memoryBandwidth, 300e9 * 0.56, 25e9);
  gpu.halfFlops = 312e12 * 0.83;
  gpu.singleFlops = 19.5e12 * 0.9;
  gpu.attentionShare = 0.4;
  return gpu;
}

Hardware h100() {
  Hardware gpu = node("H100-80GB", 80, 3350e9, 450e9 * 0.8, 50e9);
  gpu.halfFlops = 989e12 * 0.745;
  gpu.singleFlops = 67e12 * 0.8;
  gpu.attentionShare = 0.26;
  return gpu;
}

}  // namespace

Hardware genericHost() {
  return {.name = "CPU",
          .onHost = true,
          .backendName = "gloo",
          .ranksPerNode = kMostRanks,
          .halfFlops = 60e9,
          .singleFlops = 60e9,
          .attentionShare = 0.5,
          .memoryBandwidth = 15e9,
          .kernelLatency = 1.5e-6,
          .overlapSlowdown = 2,
          .inside = {50e-6, 125e6},
          .between = {50e-6, 125e6}};
}

Hardware preset(std::string_view name, std::string_view what) {
  std::string word = spelling(name);
  for (const std::string_view filler : {"nvidia", "sxm4", "sxm5", "sxm", "hbm3", "gib", "gb", "g"}) {
    if (const size_t at = word.find(filler); at != std::string::npos) word.erase(at, filler.size());
  }
  if (word == "a100" || word == "a10080") return a100(80, 2039e9);
  if (word == "a10040") return a100(40, 1555e9);
  if (word == "h100" || word == "h10080") return h100();
  fail(what, " is ", inQuotes(name),
       "; the presets are A100-40GB, A100-80GB and H100-80GB. For other hardware, run `shardwright profile "
       "hardware` and pass its file with --hardware.");
}

}  // namespace shardwright::planner
