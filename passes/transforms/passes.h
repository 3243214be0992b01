// The passes over a rank's graph, and the pipeline that runs them.
#pragma once

#include <span>

#include "passes/ir/graph.h"

namespace shardwright::passes {

void promoteLinear(Graph& graph);
void simplify(Graph& graph);
void dropRepeats(Graph& graph);
void shareResults(Graph& graph);
void scatterSums(Graph& graph);
void bundleStored(Graph& graph);
void mergeProducts(Graph& graph);
void fuseEpilogues(Graph& graph);
void fuseNorms(Graph& graph);
void fuseRotary(Graph& graph);
void mergeSums(Graph& graph);
void chunkProducts(Graph& graph);
void overlap(Graph& graph);

/// Moves the views of collectives' results down to their first uses, since they read no data.
void sinkViews(Graph& graph);
/// Moves the pieces of the parameters that mergeProducts stacks next to each other, so that it copies
/// nothing.
void placeSiblings(const Graph& graph, const std::vector<Tensor>& inputs);

/// All that is known of a pass. sw.compile's options and the manual's page are made from these.
struct Pass {
  const char* name;
  void (*run)(Graph&);
  bool byDefault = true;
  /// Whether it still runs if the graph then goes to Inductor.
  bool withInductor = true;
  /// It may add, drop, change or reorder collectives, so the ranks compare what it did.
  bool touchesCollectives = false;
  const char* summary;
};

/// In the order in which they run.
std::span<const Pass> allPasses();

struct PassOptions {
  std::vector<std::string> names;
  /// If set, its ranks all run the pipeline, and a pass is undone unless all changed their collectives alike.
  const Mesh* mesh = nullptr;
  /// If set, receives each pass's graph before and after.
  std::string* log = nullptr;
};

/// Returns the names of the passes that changed the graph.
std::vector<std::string> runPasses(Graph& graph, const PassOptions& options);

/// For a graph of one device: spreads the splits of `layouts`, which has an entry for each value, in both
/// directions. Null entries stand for whole values. Inputs that are not listed as `free` keep their layout,
/// and so do free ones that some operator would have to move.
void propagate(const Graph& graph, const Mesh& mesh, const std::vector<int64_t>& free,
               std::vector<LayoutPtr>& layouts);

/// A stretch of the backward part.
struct Portion {
  /// The node before which it ends.
  size_t end;
  /// Positions of the inputs whose gradients are finished by then.
  Shape inputs;
};

/// Takes the layout of each input's gradient, if it has one. Returns nothing unless a sum could overlap, and
/// all ranks cut at the same places. Every rank must call this.
std::vector<Portion> portionsOf(Graph graph, const std::vector<LayoutPtr>& gradients, const Mesh& mesh);

}  // namespace shardwright::passes
