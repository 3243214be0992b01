#include "planner/model_search/prices.h"

#include <map>
#include <numeric>

#include "planner/layer_search/layer_plan.h"

namespace shardwright::model_search {
namespace {

using planner::Collective;

// On the host, in launches of a bare kernel: a sharded operator under autograd, and packing and unpacking
// around a collective.
constexpr double kLaunchesPerOperator = 5, kLaunchesPerCollective = 25;
// An update of one parameter takes so many kernels there.
constexpr double kUpdateKernels = 8;
// A hook that exchanges statistics makes this many more passes over its operand than the plain kernel.
constexpr double kHookPasses = 3, kHookKernels = 12;

// How much longer than its bytes suggest an operator takes on the host, where arithmetic is not free. These
// weights are a fit to the models of benchmarks/autoplan/accuracy.py, and GPUs do without them.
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

int64_t largestPart(const Split& split, int ranks) {
  Shape counts(ranks);
  int64_t at = 0;
  for (const Run& run : split.pattern()) {
    counts[run.owner] += split.size() / split.period() * run.length +
                         std::clamp<int64_t>(split.size() % split.period() - at, 0, run.length);
    at += run.length;
  }
  return std::ranges::max(counts);
}

double pieceSize(const LayoutPtr& layout) {
  return layout ? static_cast<double>(product(largestPiece(*layout))) : 0;
}

// The part of a product that the busiest rank computes. An axis that splits any operand or result divides it.
double shareOfWork(const std::vector<LayoutPtr>& operands, const std::vector<LayoutPtr>& results) {
  std::array<double, Mesh::kMaxAxes> shares{};
  shares.fill(1);
  for (const auto* list : {&operands, &results})
    for (const LayoutPtr& layout : *list)
      for (int a = 0; layout && a < layout->mesh().rank(); ++a)
        if (const Placement& own = (*layout)[a]; own.isSplit() && own.split.size() > 0)
          shares[a] =
              std::min(shares[a], static_cast<double>(largestPart(own.split, layout->mesh().axes[a].size)) /
                                      static_cast<double>(own.split.size()));
  return std::reduce(shares.begin(), shares.end(), 1.0, std::multiplies());
}

// The bytes of each operand's largest piece; 0 for a Python number.
std::vector<double> operandBytes(const Signature& signature, const std::vector<LayoutPtr>& operands) {
  std::vector<double> bytes;
  for (const IValue& value : signature.call.args)
    forEachTensor(value, [&](const Tensor& tensor, int) {
      bytes.push_back(pieceSize(operands[bytes.size()]) * static_cast<double>(tensor.element_size()));
    });
  return bytes;
}

}  // namespace

Shape largestPiece(const Layout& layout) {
  Shape shape = layout.shape();
  for (int a = 0; a < layout.mesh().rank(); ++a) {
    const Placement& own = layout[a];
    if (!own.isSplit() || own.split.size() == 0) continue;
    shape[own.dim] =
        ceilDiv(shape[own.dim] * largestPart(own.split, layout.mesh().axes[a].size), own.split.size());
  }
  return shape;
}

double pieceBytes(const Layout& layout, double elementBytes) {
  return static_cast<double>(product(largestPiece(layout))) * elementBytes;
}

double Machine::streamSeconds(double bytes) const {
  return hardware.kernelLatency * (hardware.onHost ? kLaunchesPerOperator : 1) +
         bytes / hardware.memoryBandwidth;
}

double Machine::updateSeconds(double bytes, double elementBytes) const {
  return (hardware.onHost ? kUpdateKernels * streamSeconds(0) : 0) +
         bytes / elementBytes * optimizer.updateBytes(elementBytes) / hardware.memoryBandwidth;
}

Price Machine::collective(Collective kind, int axis, double bytes) const {
  const planner::Group group = groups[axis];
  if (group.size == 1 || bytes == 0) return {};
  const double traffic = planner::trafficShare(kind, group.size) * bytes;
  Price price{hardware.seconds(kind, group, bytes), traffic, kind == Collective::kAllReduce ? 0 : bytes};
  if (backend().sharesCores)
    price.seconds += kLaunchesPerCollective * hardware.kernelLatency + 3 * bytes / hardware.memoryBandwidth;
  return price;
}

Price Machine::logged(std::string_view kind, int axis, double received) const {
  const Collective priced = kind == "all_reduce"       ? Collective::kAllReduce
                            : kind == "all_gather"     ? Collective::kAllGather
                            : kind == "reduce_scatter" ? Collective::kReduceScatter
                                                       : Collective::kAllToAll;
  // A rank that only sends still waits for the call.
  Price price =
      collective(priced, axis, std::max(received, 1.0) / planner::trafficShare(priced, groups[axis].size));
  price.traffic = received;
  return price;
}

double Machine::viewSeconds() const { return hardware.onHost ? streamSeconds(0) / 2 : 0; }

Price Machine::aroundExchange(const Signature& signature, const std::vector<LayoutPtr>& operands,
                              bool halos) const {
  const std::vector<double> bytes = operandBytes(signature, operands);
  double largest = 0;
  for (size_t k = 0; k < bytes.size(); ++k)
    if (signature.streamed[k]) largest = std::max(largest, bytes[k]);
  return {
      halos ? streamSeconds(2 * largest) : kHookKernels * streamSeconds(kHookPasses * largest / kHookKernels),
      0, largest};
}

Price Machine::compute(const Signature& signature, const std::vector<LayoutPtr>& operands,
                       const std::vector<LayoutPtr>& results) const {
  const std::vector<double> read = operandBytes(signature, operands);
  double bytes = 0;
  for (size_t k = 0; k < read.size(); ++k) bytes += signature.streamed[k] ? read[k] : 0;
  // On the host, every rank draws all the numbers that one device would.
  const bool drawsAll = hardware.onHost && signature.call.op.hasTag(at::Tag::nondeterministic_seeded) &&
                        !signature.work.attends;
  Price price;
  for (size_t r = 0; r < results.size(); ++r) {
    if (!results[r] || signature.name.find("empty") != std::string::npos) continue;
    const double count = drawsAll ? static_cast<double>(results[r]->numel()) : pieceSize(results[r]);
    bytes += count * static_cast<double>(signature.results[r]->elementBytes());
    if (drawsAll) price.scratch += count;
  }
  price.seconds = streamSeconds(bytes * (hardware.onHost ? hostWeight(signature.name) : 1));
  if (signature.work.flops > 0) {
    const double rate = hardware.flops(static_cast<int>(signature.work.elementBytes)) *
                        (signature.work.attends ? hardware.attentionShare : 1);
    price.seconds += signature.work.flops * shareOfWork(operands, results) / rate;
  }
  return price;
}

}  // namespace shardwright::model_search
