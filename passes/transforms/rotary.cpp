// Makes one call of rotary positions: x * cos + cat(-second half of x, first half of x) * sin.
#include "passes/ir/rewrite.h"
#include "passes/transforms/passes.h"

namespace shardwright::passes {
namespace {

// Whether `value` is the first or the second half of the rows of `whole`.
bool isHalfOf(const Rewrite& graph, int value, int whole, int which) {
  const int n = value == kNone ? kNone : graph.producer(value);
  if (n == kNone || !graph[n].is("aten::slice.Tensor") || graph[n].operand(0) != whole) return false;
  const Type& type = graph.type(whole);
  const int64_t half = graph.type(value).sizes.back();
  return type.sizes.back() == 2 * half && half > 0 && isNumber(graph[n].constant(4), 1) &&
         graph[n].constant(2).toOptional<int64_t>().value_or(0) == which * half;
}

void fuseRotaryFrom(Rewrite& graph, int negation) {
  const int joined = graph.soleUser(negation, "aten::cat"),
            turned = graph.soleUser(joined, "aten::mul.Tensor");
  const int sum = graph.soleUser(turned, "aten::add.Tensor");
  if (sum == kNone || !isNumber(graph[sum].constant(2), 1)) return;
  const int term = graph.otherOperand(sum, turned), straight = term == kNone ? kNone : graph.producer(term);
  if (graph.soleUser(straight, "aten::add.Tensor") != sum || !graph[straight].is("aten::mul.Tensor")) return;
  const int input = graph[straight].operand(0), cos = graph[straight].operand(1);
  const int sin = graph.otherOperand(turned, joined);
  const Values& halves = graph[joined].args[0].values;
  if (input == kNone || cos == kNone || sin == kNone || halves.size() != 2 ||
      halves[0] != graph[negation].result() || !isHalfOf(graph, graph[negation].operand(0), input, 1) ||
      !isHalfOf(graph, halves[1], input, 0))
    return;
  const Type &type = graph.type(input), &angles = graph.type(sin);
  const auto isAlike = [&](int value) {
    return graph.type(value).dtype == type.dtype && graph.lastWrite(value) < std::min(negation, straight);
  };
  if (!at::isFloatingType(type.dtype) || graph.type(graph[joined].result()).sizes != type.sizes ||
      angles.dims() == 0 || angles.sizes.back() != type.sizes.back() ||
      angles.sizes != graph.type(cos).sizes || !isAlike(input) || !isAlike(cos) || !isAlike(sin) ||
      !graph.type(graph[sum].result()).matches(graph.type(term)))
    return;
  graph.emit(sum, "shardwright::rotary", {Argument::of(input), Argument::of(cos), Argument::of(sin)},
             graph[sum].results);
  for (const int step : {negation, joined, turned, straight, sum}) graph.erase(step);
}

}  // namespace

void fuseRotary(Graph& whole) {
  Rewrite graph(whole);
  for (int n = 0; n < graph.size(); ++n)
    if (graph[n].is("aten::neg")) fuseRotaryFrom(graph, n);
  graph.commit();
}

}  // namespace shardwright::passes
