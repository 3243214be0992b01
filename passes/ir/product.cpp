#include "passes/ir/product.h"

namespace shardwright::passes {

bool isLinear(const Rewrite& graph, int n) {
  if (n == kNone || graph.isErased(n)) return false;
  const Node& node = graph[n];
  const bool biased = node.is("aten::addmm"), fused = node.is("shardwright::fused_linear");
  if (!(biased || fused || node.is("aten::mm")) || node.result() == kNone) return false;
  const Type& type = graph.type(node.result());
  if (type.dims() != 2 || !at::isFloatingType(type.dtype)) return false;
  for (size_t k = 0; k < (biased ? 3 : 2); ++k) {
    if (node.operand(k) == kNone) return false;
    const Type& operand = graph.type(node.operand(k));
    if (biased && k == 0 ? operand.sizes != Shape{type.sizes[1]} : operand.dims() != 2) return false;
  }
  if (biased) return isNumber(node.constant(3), 1) && isNumber(node.constant(4), 1);
  return !fused || node.constant(3).toStringRef() == "none";
}

int inputOf(const Node& linear) { return linear.operand(linear.is("aten::addmm") ? 1 : 0); }

Linear linearOf(Rewrite& graph, int n, int at) {
  const Node& node = graph[n];
  if (node.is("shardwright::fused_linear")) return {node.operand(0), node.operand(1), node.operand(2)};
  if (node.is("aten::mm")) return {node.operand(0), graph.emitTranspose(at, node.operand(1))};
  return {node.operand(1), graph.emitTranspose(at, node.operand(2)), node.operand(0)};
}

int emitLinear(Rewrite& graph, int n, const Linear& linear) {
  const Type &input = graph.type(linear.input), &weight = graph.type(linear.weight);
  const int result = graph.add(Type::dense(input.dtype, {input.sizes[0], weight.sizes[0]}));
  return graph.emit(n, "shardwright::fused_linear", linear.arguments(), {result});
}

}  // namespace shardwright::passes
