#include "passes/ir/rewrite.h"
#include "passes/transforms/passes.h"
#include "plugin/comm/agree.h"
#include "plugin/layout/error.h"

namespace shardwright::passes {
namespace {

struct Pass {
  const char* name;
  void (*run)(Graph&);
  bool touchesCollectives;
};

constexpr std::array kPasses{
    Pass{"promote_linear", promoteLinear, true},
    Pass{"simplify", simplify, false},
    Pass{"drop_repeats", dropRepeats, true},
    Pass{"scatter_sums", scatterSums, true},
    Pass{"bundle_parameters", bundleStored, true},
    Pass{"merge_products", mergeProducts, false},
    Pass{"fuse_epilogue", fuseEpilogues, false},
    Pass{"merge_sums", mergeSums, true},
    Pass{"chunk_products", chunkProducts, true},
    Pass{"overlap", overlap, false},  // keeps the order in which collectives start
};

int64_t collectivesDigest(const Graph& graph) {
  size_t digest = 0;
  for (const Node& node : graph.nodes)
    if (node.isCollective()) digest = c10::get_hash(digest, node.history, node.op.operator_name().name);
  return static_cast<int64_t>(digest);
}

size_t operatorsDigest(const Graph& graph) {
  size_t digest = 0;
  for (const Node& node : graph.nodes) digest = c10::get_hash(digest, node.op);
  return digest;
}

// Ranks' graphs differ where shards are empty or uneven, so a pattern may match on some ranks only.
bool ranksAgree(int64_t before, int64_t after, const Mesh& mesh) {
  const std::vector<Shape> all = fromAllRanks({before, after}, mesh);
  return std::ranges::all_of(all, [](const Shape& own) { return own[0] == own[1]; }) ||
         std::ranges::count(all, all[0]) == std::ssize(all);
}

}  // namespace

std::vector<std::string> passNames() {
  std::vector<std::string> names;
  names.reserve(kPasses.size());
  for (const Pass& pass : kPasses) names.emplace_back(pass.name);
  return names;
}

std::vector<std::string> runPasses(Graph& graph, const PassOptions& options) {
  for (const std::string& name : options.names)
    if (std::ranges::count(kPasses, name, &Pass::name) == 0)
      refuse("there is no pass '", name, "'. Use one of ", c10::Join(", ", passNames()), ".");
  removeDead(graph);
  graph.verify();
  uint64_t serial = 0;
  for (Node& node : graph.nodes)
    if (node.isCollective()) node.history = ++serial;

  std::vector<std::string> effective;
  size_t digest = operatorsDigest(graph);
  for (const Pass& pass : kPasses) {
    if (std::ranges::count(options.names, pass.name) == 0) continue;
    if (options.log != nullptr) *options.log += text("# before ", pass.name, "\n", graphText(graph));
    std::optional<Graph> original;
    if (options.mesh != nullptr && pass.touchesCollectives) original = graph;
    pass.run(graph);
    const bool undone =
        original && !ranksAgree(collectivesDigest(*original), collectivesDigest(graph), *options.mesh);
    if (undone) graph = std::move(*original);
    if (const size_t after = operatorsDigest(graph); std::exchange(digest, after) != after) {
      graph.verify();
      effective.emplace_back(pass.name);
    }
    if (options.log != nullptr)
      *options.log +=
          text("# after ", pass.name, undone ? " (undone: the ranks disagree)" : "", "\n", graphText(graph));
  }
  return effective;
}

}  // namespace shardwright::passes
