// The backward of merged linear layers. Their results' gradients are put side by side once the last has come.
#include <set>

#include "passes/transforms/siblings.h"

namespace shardwright::passes {
namespace {

// The one product of backward whose right operand is `right` and whose left one `fits`, or kNone.
int onlyProduct(const Rewrite& graph, int right, c10::function_ref<bool(int)> fits) {
  Values found;
  for (const int n : graph.users(right))
    if (const Node& node = graph[n]; node.backward && !graph.isErased(n) && node.is("aten::mm") &&
                                     node.operand(1) == right && fits(node.operand(0)) &&
                                     graph.lastWrite(node.operand(0)) < n &&
                                     graph.lastWrite(node.result()) == kNone)
      found.push_back(n);
  return found.size() == 1 ? found[0] : kNone;
}

bool isPlainSum(const Rewrite& graph, int n) {
  const Node& node = graph[n];
  const auto isLikeResult = [&](int term) {
    return term != kNone && graph.type(term).matches(graph.type(node.result())) && graph.lastWrite(term) < n;
  };
  return node.is("aten::add.Tensor") && isNumber(node.constant(2), 1) && isLikeResult(node.operand(0)) &&
         isLikeResult(node.operand(1));
}

// The reshapes and sums that the result of node `n` goes through, for as long as nothing else reads it.
Values sumsAfter(const Rewrite& graph, int n) {
  Values path;
  while (graph.isUsedOnce(graph[n].result())) {
    n = graph.users(graph[n].result())[0];
    if (graph.isErased(n) || !(graph[n].isReshape() || isPlainSum(graph, n))) break;
    path.push_back(n);
  }
  return path;
}

// If all `products` end in one sum, takes all but `kept` out of it.
bool leaveOneTerm(Rewrite& graph, const Values& products, int kept) {
  const Values trunk = sumsAfter(graph, kept);
  std::set<int> nodes, gone;
  for (const int product : products) {
    if (product == kept) continue;
    const Values path = sumsAfter(graph, product);
    const auto* const meeting = std::ranges::find_first_of(path, trunk);
    if (meeting == path.end()) return false;
    nodes.insert(path.begin(), meeting + 1);
    gone.insert(graph[product].result());
  }
  for (const int n : nodes) {
    Values terms;
    graph[n].forEachUse([&](int value) {
      if (!gone.contains(value)) terms.push_back(value);
    });
    if (terms.size() == (graph[n].isReshape() ? 1 : 2)) continue;
    terms.empty() ? (void)gone.insert(graph[n].result()) : graph.replace(graph[n].result(), terms[0]);
    graph.erase(n);
  }
  return true;
}

void mergeOfWeights(Rewrite& graph, int at, int input, const Values& gradients, int joined) {
  Values products, results;
  Shape widths;
  for (const int gradient : gradients) {
    const int n = onlyProduct(graph, input, [&](int left) {
      const int maker = graph.producer(left);
      return maker != kNone && graph[maker].is("aten::t") && graph[maker].operand(0) == gradient;
    });
    if (n == kNone || std::ranges::count(products, n) > 0 ||
        std::ranges::any_of(graph.users(graph[n].result()), [&](int user) { return user <= at; }))
      return;
    products.push_back(n);
    results.push_back(graph[n].result());
    widths.push_back(graph.type(gradient).sizes[1]);
  }
  for (const int n : products) graph.erase(n);
  const Type all =
      Type::dense(graph.type(input).dtype, {graph.type(joined).sizes[1], graph.type(input).sizes[1]});
  const int product = graph.emit(
      at, "aten::mm", {Argument::of(graph.emitTranspose(at, joined)), Argument::of(input)}, {graph.add(all)});
  // Copies, so that each gradient has memory of its own.
  graph.emit(at, "aten::split_with_sizes_copy",
             {Argument::of(product), Argument::fixed(widths), Argument::fixed(0)}, results);
}

}  // namespace

void mergeGradients(Rewrite& graph, const std::vector<Sibling>& siblings) {
  const Type& input = graph.type(siblings[0].linear.input);
  Values products;
  Argument gradients{Argument::Kind::List};
  int64_t width = 0;
  for (const Sibling& sibling : siblings) {
    const int n = onlyProduct(graph, sibling.linear.weight,
                              [&](int left) { return graph.type(left).sizes[0] == input.sizes[0]; });
    if (n == kNone || std::ranges::count(products, n) > 0) return;
    products.push_back(n);
    gradients.values.push_back(graph[n].operand(0));
    width += graph.type(graph[n].operand(0)).sizes[1];
  }
  const int last = std::ranges::max(products);
  if (!leaveOneTerm(graph, products, last)) return;
  const int joined = graph.emit(last, "aten::cat", {gradients, Argument::fixed(1)},
                                {graph.add(Type::dense(input.dtype, {input.sizes[0], width}))});
  graph.emit(last, "aten::mm",
             {Argument::of(joined), Argument::of(emitStacked(graph, last, siblings, &Linear::weight))},
             {graph[last].result()});
  for (const int n : products) graph.erase(n);
  mergeOfWeights(graph, last, siblings[0].linear.input, gradients.values, joined);
}

}  // namespace shardwright::passes
