#include "planner/model_search/prices.h"

#include <numeric>

#include "planner/layer_search/layer_plan.h"

namespace shardwright::model_search {
namespace {

using planner::Collective;

// On the host, packing and unpacking around a collective take so many operators.
constexpr double kOperatorsPerCollective = 5;
// A hook that exchanges statistics makes this many more passes over its operand than the plain kernel.
constexpr double kHookPasses = 3, kHookKernels = 12;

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

// On the host, every rank draws all the numbers that one device would.
bool drawsAll(const Signature& signature, bool onHost) {
  return onHost && signature.call.op.hasTag(at::Tag::nondeterministic_seeded) && !signature.work.attends;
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
  return hardware.operatorSeconds(planner::kOtherOperators, {bytes});
}

double Machine::updateSeconds(double bytes, double elementBytes) const {
  return hardware.operatorSeconds(planner::kUpdate,
                                  {bytes / elementBytes * optimizer.updateBytes(elementBytes)});
}

Price Machine::collective(Collective kind, int axis, double bytes) const {
  const planner::Group group = groups[axis];
  if (group.size == 1 || bytes == 0) return {};
  const double traffic = planner::trafficShare(kind, group.size) * bytes;
  Price price{hardware.seconds(kind, group, bytes), traffic, kind == Collective::kAllReduce ? 0 : bytes};
  if (backend().sharesCores)
    price.seconds += kOperatorsPerCollective * streamSeconds(0) + 3 * bytes / hardware.memoryBandwidth;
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

double Machine::viewSeconds() const { return hardware.operatorSeconds(planner::kAnyView, {}); }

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
  Price price{
      hardware.operatorSeconds(signature.name, effortOf(signature, operands, results, hardware.onHost))};
  for (const LayoutPtr& result : results)
    if (result && drawsAll(signature, hardware.onHost)) price.scratch += static_cast<double>(result->numel());
  return price;
}

planner::Effort effortOf(const Signature& signature, const std::vector<LayoutPtr>& operands,
                         const std::vector<LayoutPtr>& results, bool onHost) {
  planner::Effort effort{0, signature.work.flops * shareOfWork(operands, results),
                         static_cast<int>(signature.work.elementBytes), signature.work.attends};
  const std::vector<double> read = operandBytes(signature, operands);
  for (size_t k = 0; k < read.size(); ++k) effort.bytes += signature.streamed[k] ? read[k] : 0;
  for (size_t r = 0; r < results.size(); ++r) {
    if (!results[r] || signature.name.find("empty") != std::string::npos) continue;
    const double count =
        drawsAll(signature, onHost) ? static_cast<double>(results[r]->numel()) : pieceSize(results[r]);
    effort.bytes += count * static_cast<double>(signature.results[r]->elementBytes());
  }
  return effort;
}

}  // namespace shardwright::model_search
