#include "passes/ir/rewrite.h"
#include "passes/transforms/passes.h"
#include "plugin/comm/agree.h"
#include "plugin/comm/subject.h"
#include "plugin/layout/error.h"

namespace shardwright::passes {
namespace {

// In the order in which they run.
constexpr auto kPasses = std::to_array<Pass>({
    {.name = "promote_linear",
     .run = promoteLinear,
     .touchesCollectives = true,
     .summary = "Moves a bias into the matrix product before it, across a collective. Not if the product or "
                "the sum has another user, if the addend is no replicated vector as long as one dim of the "
                "product, or if "
                "it has a wider dtype and is no learned weight"},
    {.name = "simplify",
     .run = simplify,
     .summary =
         "Drops additions of zeros, needless copies and chains of views, and the copies of grouped keys "
         "for one token's attention"},
    {.name = "drop_repeats",
     .run = dropRepeats,
     .touchesCollectives = true,
     .summary = "Drops collectives that are repeated, or whose results nothing uses"},
    {.name = "scatter_sums",
     .run = scatterSums,
     .touchesCollectives = true,
     .summary = "Turns an all-reduce of which each rank takes its chunk into a reduce-scatter"},
    {.name = "bundle_parameters",
     .run = bundleStored,
     .touchesCollectives = true,
     .summary = "On GPUs, gathers a block's `F` parameters in one message and scatters their gradients in "
                "one, as eager code does"},
    {.name = "merge_products",
     .run = mergeProducts,
     .byDefault = false,
     .withInductor = false,
     .summary = "Makes one product of up to four linear layers that read one input, such as q, k and v. If "
                "the input needs a gradient, backward has one product for that and one for the weights. It "
                "leaves out weights that are cast or gathered first. It moves the weights next "
                "to each other in memory, so an earlier `sw.local(weight)` no longer aliases them"},
    {.name = "fuse_epilogue",
     .run = fuseEpilogues,
     .byDefault = false,
     .summary = "Moves ReLU, tanh-GELU, their gradients and bias gradients into products"},
    {.name = "fuse_norms",
     .run = fuseNorms,
     .summary = "In graphs without backward, makes one call of an RMS norm that the model spells out, as "
                "Llama does. On GPUs that is one kernel, and a second for a half-precision weight"},
    {.name = "fuse_rotary",
     .run = fuseRotary,
     .summary = "Applies rotary positions, as Llama spells them, in at most three kernels instead of five"},
    {.name = "merge_sums",
     .run = mergeSums,
     .touchesCollectives = true,
     .summary = "Sends independent all-reduces of up to 1 MiB together, in messages of up to 8 MiB"},
    {.name = "chunk_products",
     .run = chunkProducts,
     .byDefault = false,
     .touchesCollectives = true,
     .summary = "Cuts a product and the gather before it or the sum after it, from 2 MiB, into up to 4 "
                "chunks that overlap. It cuts a gather only if the pieces are equal"},
    {.name = "share_results",
     .run = shareResults,
     .summary =
         "Computes only once what several layers compute alike, such as a mask, if it has at most 1 MiB "
         "or is kept for backward anyway"},
    {.name = "overlap",
     .run = overlap,
     .summary =
         "Starts each collective early, keeping their order, and waits for it at its first use. On GPUs, "
         "backward also hands over data-parallel gradients as it goes, so that their sums run beside it"},
});

// c10::get_hash would give the histories 3, 4 and 2, 5 one digest.
size_t collectivesDigest(const Graph& graph) {
  size_t digest = 0;
  for (const Node& node : graph.nodes)
    if (node.isCollective())
      digest = mixed(mixed(digest, node.history), c10::get_hash(node.op.operator_name().name));
  return digest;
}

size_t operatorsDigest(const Graph& graph) {
  size_t digest = 0;
  for (const Node& node : graph.nodes) digest = mixed(digest, c10::get_hash(node.op));
  return digest;
}

// Ranks' graphs differ where shards are empty or uneven, so a pattern may match on some ranks only.
bool changedAlike(const Graph& original, const Graph& changed, const Mesh& mesh) {
  const size_t before = collectivesDigest(original), after = collectivesDigest(changed);
  return ranksAgree(before == after ? 0 : mixed(before, after), mesh);
}

}  // namespace

std::span<const Pass> allPasses() { return kPasses; }

std::vector<std::string> runPasses(Graph& graph, const PassOptions& options) {
  for (const std::string& name : options.names) {
    if (std::ranges::count(kPasses, name, &Pass::name) > 0) continue;
    std::string known;
    for (const Pass& pass : kPasses) known += text(known.empty() ? "" : ", ", pass.name);
    refuse("there is no pass '", name, "'. Use one of ", known, ".");
  }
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
    const bool undone = original && !changedAlike(*original, graph, *options.mesh);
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
