// Cutting a graph's backward part, so that autograd gets its first gradients while the rest is computed.
// Their sums can then overlap it, and they are added to earlier ones before the next take up memory.
#include <map>

#include "passes/ir/rewrite.h"
#include "passes/transforms/passes.h"
#include "plugin/comm/agree.h"
#include "plugin/comm/subject.h"
#include "plugin/training/sum_bucket.h"

namespace shardwright::passes {
namespace {

// A model of less than this many buckets is still cut into so many portions.
constexpr int64_t kLeastPortions = 8;

// The inputs, by the node after which nothing touches their gradients' memory.
std::map<int, Shape> byLastTouch(Graph& whole) {
  const Rewrite graph(whole);
  std::vector<int> last(whole.types.size(), graph.begin(true));
  for (int n = graph.begin(true); n < graph.size(); ++n) {
    const auto touch = [&](int value) {
      if (value != kNone) last[graph.storage(value)] = n + 1;
    };
    graph[n].forEachUse(touch);
    std::ranges::for_each(graph[n].results, touch);
  }
  std::map<int, Shape> inputs;
  for (int64_t k = 0; k < std::ssize(whole.gradients); ++k)
    if (whole.gradients[k] != kNone) inputs[last[graph.storage(whole.gradients[k])]].push_back(k);
  return inputs;
}

}  // namespace

std::vector<Portion> portionsOf(Graph graph, const std::vector<LayoutPtr>& gradients, const Mesh& mesh) {
  const auto onStreams = [](const Axis* axis) { return axis->backend.onStreams; };
  Shape bytes(gradients.size());
  for (size_t k = 0; k < gradients.size(); ++k)
    if (gradients[k] && std::ranges::any_of(pendingAxes(*gradients[k]), onStreams))
      bytes[k] = nominalBytes(*gradients[k], graph.types[graph.gradients[k]].dtype);
  const int64_t total = c10::sum_integers(bytes);
  if (total == 0) return {};

  const int64_t enough = std::min(kBucketBytes, ceilDiv(total, kLeastPortions));
  std::vector<Portion> portions;
  int64_t filled = enough;
  for (const auto& [end, inputs] : byLastTouch(graph)) {
    if (filled >= enough) portions.emplace_back(), filled = 0;
    portions.back().end = end;
    for (const int64_t k : inputs) portions.back().inputs.push_back(k), filled += bytes[k];
  }
  portions.back().end = graph.nodes.size();
  // Sums start between the portions, and must keep one order with the graph's own collectives on all ranks.
  const Shape collectives = graph.collectivesBefore();
  size_t digest = 0;
  for (Portion& portion : portions) {
    std::ranges::sort(portion.inputs);
    digest = mixedWith(mixed(digest, collectives[portion.end]), portion.inputs);
  }
  return ranksAgree(digest, mesh) && portions.size() > 1 ? portions : std::vector<Portion>();
}

}  // namespace shardwright::passes
