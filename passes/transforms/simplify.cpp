// Removes what partitioning leaves behind: zeros that stand in for another rank's addend, and idle views.
#include "passes/ir/rewrite.h"
#include "passes/transforms/passes.h"

namespace shardwright::passes {
namespace {

bool isZero(const Rewrite& graph, int value) {
  if (value == kNone || graph.lastWrite(value) != kNone || graph.isOutside(value)) return false;
  const Node& maker = graph[graph.producer(graph.storage(value))];
  return maker.is("aten::zeros_like") || maker.is("aten::zeros");
}

// Whether nothing but one argument can reach the value's storage.
bool isPrivate(const Rewrite& graph, int value) {
  for (; graph.producer(value) != kNone && graph.isUsedOnce(value) && !graph.isReplaced(value);
       value = graph[graph.producer(value)].operand(0)) {
    if (graph.storage(value) == value) return true;
    if (!graph[graph.producer(value)].isReshape()) break;
  }
  return false;
}

// Node `n` copies `source`. It can go if nobody could tell the two apart.
bool dropCopy(Rewrite& graph, int n, int source) {
  const int copy = graph[n].result();
  if (source == kNone || copy == kNone || !graph.type(copy).matches(graph.type(source)) ||
      graph.isRestrided(copy))
    return false;
  const bool unchanging = graph.lastWrite(source) < n && graph.lastWrite(copy) == kNone &&
                          !graph.escapes(copy) && !graph.escapes(source) && !graph.isOutside(source);
  // What backward gets from forward must last, since backward may run again.
  const bool samePart = graph.producer(graph.storage(source)) >= graph.begin(graph[n].backward);
  if (!unchanging && !(samePart && isPrivate(graph, source))) return false;
  graph.replace(copy, source);
  graph.erase(n);
  return true;
}

void shortenReshapes(Rewrite& graph, int n) {
  const int operand = graph[n].operand(0), result = graph[n].result();
  if (operand == kNone || result == kNone) return;
  const int base = graph.beforeReshapes(operand);
  if (graph.type(result).matches(graph.type(base))) {
    graph.replace(result, base);
    graph.erase(n);
  } else if (base != operand && graph.type(base).isContiguous() && graph.type(result).isContiguous()) {
    graph.emitView(n, base, graph.type(result).sizes, result);
    graph.erase(n);
  }
}

}  // namespace

void simplify(Graph& whole) {
  Rewrite graph(whole);
  for (int n = 0; n < graph.size(); ++n) {
    const Node& node = graph[n];
    if (node.is("aten::add.Tensor") && isNumber(node.constant(2), 1)) {
      if (isZero(graph, node.operand(1)) && dropCopy(graph, n, node.operand(0))) continue;
      if (isZero(graph, node.operand(0))) dropCopy(graph, n, node.operand(1));
    } else if (node.is("aten::addmm") && isNumber(node.constant(4), 1) && isZero(graph, node.operand(0))) {
      graph.emit(n, "aten::mm", {node.args[1], node.args[2]}, node.results);
      graph.erase(n);
    } else if (node.is("aten::clone")) {
      dropCopy(graph, n, node.operand(0));
    } else if (node.isReshape()) {
      shortenReshapes(graph, n);
    }
  }
  graph.commit();
}

}  // namespace shardwright::passes
