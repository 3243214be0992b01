#include "planner/model_search/prices.h"

#include <map>

#include "planner/layer_search/layer_plan.h"
#include "planner/model_search/operators.h"

namespace shardwright::model_search {
namespace {

using planner::Collective;

// On the host, in launches of a bare kernel: a sharded operator under autograd, and packing and unpacking
// around a collective.
constexpr double kLaunchesPerOperator = 5, kLaunchesPerCollective = 25;
// Adam reads or writes the parameter, its gradient and its moments so often, in so many kernels.
constexpr double kUpdatePasses = 18, kUpdateKernels = 8;

// How much longer than its bytes suggest an operator takes on the host, where arithmetic is not free.
double hostWeight(const std::string& name) {
  static const std::map<std::string, double> weights{{"gelu", 2},
                                                     {"gelu_backward", 2},
                                                     {"tanh", 5},
                                                     {"silu", 1.5},
                                                     {"exp", 1.5},
                                                     {"_softmax", 2},
                                                     {"_safe_softmax", 4},
                                                     {"_log_softmax", 2},
                                                     {"bernoulli_", 20},
                                                     {"native_layer_norm", 1.5},
                                                     {"native_layer_norm_backward", 2},
                                                     {"native_batch_norm", 4},
                                                     {"_log_softmax_backward_data", 4},
                                                     {"native_batch_norm_backward", 2},
                                                     {"native_group_norm", 2},
                                                     {"max_pool2d_with_indices", 15}};
  const auto found = weights.find(name);
  return found == weights.end() ? 1 : found->second;
}

double pieceSize(const LayoutPtr& layout) {
  return layout ? static_cast<double>(product(largestPiece(*layout))) : 0;
}

double productFlops(const Signature& signature, const std::vector<LayoutPtr>& operands,
                    const std::vector<LayoutPtr>& results) {
  if (signature.name.starts_with("convolution")) {
    const bool backward = signature.name != "convolution", transposed = signature.call.flag("transposed");
    const LayoutPtr &input = operands[backward ? 1 : 0], &weight = operands[backward ? 2 : 1];
    const LayoutPtr& output = backward ? operands[0] : results[0];
    const double passes =
        backward ? static_cast<int>(signature.call.wants(0)) + static_cast<int>(signature.call.wants(1)) : 1;
    return 2 * passes * pieceSize(transposed ? input : output) *
           static_cast<double>(product(largestPiece(*weight), 1));
  }
  const size_t left = signature.name == "_grouped_mm" ? 0 : operands.size() - 2;
  return 2 * pieceSize(operands[left]) * static_cast<double>(largestPiece(*results[0]).back());
}

double attentionFlops(const Signature& signature, const std::vector<LayoutPtr>& operands) {
  const bool backward = signature.name.ends_with("backward");
  const double keys = static_cast<double>(signature.call.tensor("key").size(-2));
  return (backward ? 10 : 4) * pieceSize(operands[backward ? 1 : 0]) * keys *
         (signature.call.flag("is_causal") ? 0.5 : 1);
}

}  // namespace

Shape largestPiece(const Layout& layout) {
  Shape shape = layout.shape();
  for (int a = 0; a < layout.mesh().rank(); ++a) {
    const Placement& own = layout[a];
    if (!own.isSplit() || own.split.size() == 0) continue;
    Shape counts(layout.mesh().axes[a].size);
    int64_t at = 0;
    for (const Run& run : own.split.pattern()) {
      counts[run.owner] += own.split.size() / own.split.period() * run.length +
                           std::clamp<int64_t>(own.split.size() % own.split.period() - at, 0, run.length);
      at += run.length;
    }
    shape[own.dim] = ceilDiv(shape[own.dim] * std::ranges::max(counts), own.split.size());
  }
  return shape;
}

double pieceBytes(const Layout& layout, double elementBytes) {
  return static_cast<double>(product(largestPiece(layout))) * elementBytes;
}

planner::Hardware genericHost() {
  return {.name = "CPU",
          .ranksPerNode = planner::kMostRanks,
          .halfFlops = 60e9,
          .singleFlops = 60e9,
          .attentionShare = 0.5,
          .memoryBandwidth = 15e9,
          .kernelLatency = 1.5e-6,
          .overlapSlowdown = 2,
          .inside = {50e-6, 125e6},
          .between = {50e-6, 125e6}};
}

double Machine::streamSeconds(double bytes) const {
  return hardware.kernelLatency * (isHost ? kLaunchesPerOperator : 1) + bytes / hardware.memoryBandwidth;
}

double Machine::updateSeconds(double bytes) const {
  return (isHost ? kUpdateKernels * streamSeconds(0) : 0) + kUpdatePasses * bytes / hardware.memoryBandwidth;
}

Price Machine::collective(Collective kind, int axis, double bytes) const {
  const planner::Group group = groups[axis];
  if (group.size == 1 || bytes == 0) return {};
  const double traffic = planner::trafficShare(kind, group.size) * bytes;
  // Two ranks then sum by swapping, which takes one round.
  const bool swaps = !backend().reduces && group.size == 2 && kind == Collective::kAllReduce;
  Price price{swaps ? hardware.seconds(Collective::kAllToAll, group, 2 * bytes)
                    : hardware.seconds(kind, group, bytes),
              traffic, kind == Collective::kAllReduce ? 0 : bytes};
  if (backend().sharesCores)
    price.seconds += kLaunchesPerCollective * hardware.kernelLatency + 3 * bytes / hardware.memoryBandwidth;
  return price;
}

Price Machine::transfer(const Layout& from, const Layout& to, double elementBytes) const {
  Price price;
  double bytes = pieceBytes(from, elementBytes);
  const auto each = [&](const auto& visit) {
    for (int a = 0; a < from.mesh().rank(); ++a)
      if (!from[a].matches(to[a])) visit(a, static_cast<double>(groups[a].size));
  };
  // As in a real transfer, the steps that shrink the piece come first.
  each([&](int a, double ranks) { bytes /= from[a].isWhole() && to[a].isSplit() ? ranks : 1; });
  each([&](int a, double ranks) {
    if (from[a].isWhole() || !to[a].isSplit()) return;
    if (from[a].isPending()) {
      price += collective(Collective::kReduceScatter, a, bytes);
      bytes /= ranks;
    } else {
      const double share =
          from[a].dim == to[a].dim ? from[a].split.disagreement(to[a].split) * ranks / (ranks - 1) : 1;
      price += collective(Collective::kAllToAll, a, bytes * share);
    }
  });
  each([&](int a, double) {
    if (from[a].isPending() && to[a].isWhole()) price += collective(Collective::kAllReduce, a, bytes);
  });
  each([&](int a, double ranks) {
    if (from[a].isSplit() && to[a].isWhole()) price += collective(Collective::kAllGather, a, bytes *= ranks);
  });
  return price;
}

Price Machine::compute(const Signature& signature, const std::vector<LayoutPtr>& operands,
                       const std::vector<LayoutPtr>& results) const {
  const std::string& name = signature.name;
  const bool shapeOnly = name.ends_with("_like") || name.starts_with("new_");
  const bool looksUp = name == "embedding" || name == "index_select" || name.starts_with("nll_loss");
  const bool draws = signature.call.op.hasTag(at::Tag::nondeterministic_seeded) && !isAttention(signature);
  double bytes = 0, elementBytes = 4;
  Price price;
  size_t k = 0;
  for (const IValue& value : signature.call.args)
    forEachTensor(value, [&](const Tensor& tensor, int) {
      const bool broadcast = std::ranges::count(tensor.strides(), 0) > 0;
      if (!shapeOnly && !looksUp && !broadcast)
        bytes += pieceSize(operands[k]) * static_cast<double>(tensor.element_size());
      if (k++ == 0) elementBytes = static_cast<double>(tensor.element_size());
    });
  for (size_t r = 0; r < results.size(); ++r) {
    if (!results[r] || name.find("empty") != std::string::npos) continue;
    // Every rank draws all the numbers that one device would.
    const double count = draws ? static_cast<double>(results[r]->numel()) : pieceSize(results[r]);
    bytes += count * static_cast<double>(signature.results[r]->elementBytes());
    if (draws) price.scratch += count;
  }
  const double rate = hardware.flops(static_cast<int>(elementBytes));
  price.seconds = streamSeconds(bytes * (isHost ? hostWeight(name) : 1));
  if (isProduct(signature)) price.seconds += productFlops(signature, operands, results) / rate;
  if (isAttention(signature))
    price.seconds += attentionFlops(signature, operands) / (rate * hardware.attentionShare);
  return price;
}

}  // namespace shardwright::model_search
