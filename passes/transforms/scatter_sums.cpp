// Sends no sum of which only a part is used.
#include "passes/ir/rewrite.h"
#include "passes/transforms/passes.h"
#include "plugin/comm/subject.h"

namespace shardwright::passes {
namespace {

// The dim along which `slice` takes this rank's chunk, if it does.
std::optional<int64_t> chunkedDim(const Node& slice, const Type& whole, const Axis& axis) {
  if (!slice.is("aten::slice.Tensor") || slice.constant(4).toInt() != 1) return std::nullopt;
  const int64_t dim = c10::maybe_wrap_dim(slice.constant(1).toInt(), whole.dims()), size = whole.sizes[dim];
  const auto edge = [&](size_t k, int64_t otherwise) {
    const int64_t index = slice.constant(k).toOptional<int64_t>().value_or(otherwise);
    return std::clamp<int64_t>(index < 0 ? index + size : index, 0, size);
  };
  const IndexSet taken(Range{edge(2, 0), edge(3, size)});
  return taken == Split::chunk(size, axis.size).owned(axis.coordinate) ? std::optional(dim) : std::nullopt;
}

}  // namespace

void scatterSums(Graph& whole) {
  Rewrite graph(whole);
  for (int n = 0; n < graph.size(); ++n) {
    const Node& sum = graph[n];
    if (!sum.is("shardwright::all_reduce") || sum.starts || sum.result() == kNone) continue;
    int value = sum.result();
    while (graph.isUsedOnce(value) && graph[graph.users(value)[0]].isReshape())
      value = graph[graph.users(value)[0]].result();
    if (!graph.isUsedOnce(value) || graph.isRestrided(value)) continue;
    const int slice = graph.users(value)[0], part = graph[slice].result();
    const Type &type = graph.type(value), before = graph.type(sum.operand(0));
    const auto dim = chunkedDim(graph[slice], type, sum.axis());
    if (!dim || (type.sizes != before.sizes && !before.isContiguous())) continue;
    // An output's strides have been promised to the caller.
    if (graph.escapes(part) && !graph.type(part).isContiguous()) continue;

    const int addend = graph.emitView(n, sum.operand(0), type.sizes);
    Node scatter = makeNode("shardwright::reduce_scatter",
                            {Argument::of(addend), sum.args[1], sum.args[2], Argument::fixed(*dim),
                             Argument::fixed(Shape()), sum.args[3]},
                            {part});
    scatter.backward = sum.backward;
    scatter.history = mixedWith(mixed(sum.history, *dim), type.sizes);
    whole.types[part] = Type::dense(type.dtype, graph.type(part).sizes);
    graph.insert(n, std::move(scatter));
    for (int gone = slice; gone != n; gone = graph.producer(graph[gone].operand(0))) graph.erase(gone);
    graph.erase(n);
  }
  graph.commit();
}

}  // namespace shardwright::passes
