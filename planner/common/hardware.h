#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "planner/common/basics.h"
#include "planner/common/fit.h"

namespace shardwright::planner {

enum class Collective { kAllReduce, kAllGather, kReduceScatter, kAllToAll, kSend };
inline constexpr std::array<std::string_view, 5> kCollectiveNames{"all_reduce", "all_gather",
                                                                  "reduce_scatter", "all_to_all", "send"};

// The bytes that one rank sends, per byte of its buffer.
double trafficShare(Collective kind, int size);

// `size` ranks, each `stride` after the one before. All groups of such a layout work at once.
struct Group {
  int size = 1;
  int stride = 1;
  bool operator==(const Group&) const = default;
};

struct Link {
  double latency = 0;    // seconds per step
  double bandwidth = 0;  // bytes per second that one rank can send
};

// Measured times of one collective on one layout. Bytes are those of a rank's whole buffer: the result of an
// all-gather, the input of the others.
struct Curve {
  Collective kind = Collective::kAllReduce;
  Group group;
  std::vector<Point> samples;   // seconds against bytes, ascending
  std::vector<double> spreads;  // for each sample, the interquartile range over the median
  Line fit;                     // latency + bytes / bandwidth

  // Follows the samples where there are any, since backends change algorithm with size; the fit extends them.
  double seconds(double bytes) const;
  double bandwidth() const { return trafficShare(kind, group.size) / fit.slope; }
};

struct MatmulSample {
  int elementBytes = 2;
  int size = 0;  // of each side
  double seconds = 0;
  double spread = 0;
};

// What one call of an operator has to do.
struct Effort {
  double bytes = 0;  // read and written
  double flops = 0;  // in products
  int elementBytes = 4;
  bool attends = false;
};

// Names in Hardware::operators that stand for any view, for the optimizer's update of one parameter, and for
// the operators that were not timed.
inline constexpr std::string_view kAnyView = "view", kUpdate = "update", kOtherOperators = "other";

struct Hardware {
  std::string name;
  bool onHost = false;               // its kernels run on the host's cores
  std::string backendName = "nccl";  // c10d's; with `onHost`, it selects the runtime's Backend
  int ranks = 0;                     // that were profiled; 0 for a preset
  int ranksPerNode = 1;
  bool oneNode = false;  // no group crosses nodes, even if its size does not divide the node's
  int64_t memoryBytes = 0;
  int64_t reservedBytes = 0;  // for the driver, communication buffers and fragmentation

  double halfFlops = 0;  // what a large matrix product sustains, per second
  double singleFlops = 0;
  std::vector<MatmulSample> matmuls;  // that those rates were fitted to
  double attentionShare = 1;          // of those rates, for a fused attention kernel
  double memoryBandwidth = 0;
  double kernelLatency = 0;
  double overlapSlowdown = 1;  // of computation and communication while they run together
  // By name: a call's time in a training step, against its idealSeconds. Only CPUs are profiled for these.
  std::map<std::string, Line, std::less<>> operators;

  Link inside;                // a node
  Link between;               // nodes
  std::vector<Curve> curves;  // they take the place of the links wherever one applies

  // The part of the cluster that a job of this size sees. Throws if it needs a link that was not measured.
  Hardware forRanks(int count) const;
  double seconds(Collective kind, Group group, double bytes) const;
  // What `communication` adds to a step when it runs beside `computation`.
  double exposed(double communication, double computation) const;
  // How many of a group's ranks share a node, at worst.
  int together(Group group) const;
  double flops(int elementBytes) const { return elementBytes > 2 ? singleFlops : halfFlops; }
  double matmulSeconds(double rows, double inner, double columns, int elementBytes) const;
  // At the rates above, and with no latency.
  double idealSeconds(const Effort& effort) const;
  double operatorSeconds(std::string_view name, const Effort& effort) const;
};

// Accepts names as people write them: "h100", "NVIDIA A100-SXM4-40GB". `what` starts the error message.
Hardware preset(std::string_view name, std::string_view what);

// For when no profile is given: one core of a server, and gloo on Ethernet. Assuming a slow network keeps
// traffic low, which costs little if the network is in fact fast.
Hardware genericHost();

// The line that heads a report.
std::string summarize(const Hardware& hardware, int ranks);

Json hardwareToJson(const Hardware& hardware);
Hardware hardwareFromJson(const Json& json);

// Fits rates, curves and links to the profiler's readings, which use the file's keys.
Hardware fitHardware(const Json& readings);

// Sets `operators` from the calls and the whole steps of the profiler's networks.
void fitOperators(Hardware& hardware, const Json& networks);

// Sets the two links from the curves, for patterns that have no curve.
void fitLinks(Hardware& hardware);

}  // namespace shardwright::planner
