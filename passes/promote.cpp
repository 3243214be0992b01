// Fused linear promotion: a bias that is added after a product, or after the product's sum over ranks, moves
// into the product. Only the first rank of a summed axis adds it. The backward part stays as it is.
#include "passes/collectives.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace shardwright::passes {
namespace {

struct Bias {
  int input = kNone;
  /// The eager rules have given the bias to another rank already, and this one adds zeros.
  bool elsewhere = false;
};

// A vector from outside, as wide as the rows that it is added to.
std::optional<Bias> findBias(const Rewrite& graph, int value, int64_t width) {
  Bias bias;
  if (const int n = graph.producer(value); n != kNone && graph[n].is("aten::expand"))
    value = graph[n].operand(0);
  for (;; value = graph[graph.producer(value)].operand(0)) {
    if (value == kNone) return std::nullopt;
    const Type& type = graph.type(value);
    if (type.dims() == 0 || type.sizes.back() != width || product(type.sizes) != width ||
        !at::isFloatingType(type.dtype) || graph.lastWrite(value) != kNone)
      return std::nullopt;
    if (graph.producer(value) == kNone) break;
    const Node& node = graph[graph.producer(value)];
    bias.elsewhere |= node.is("aten::zeros_like");
    if (!node.isReshape() && !node.isCast() && !node.is("aten::zeros_like")) return std::nullopt;
  }
  bias.input = value;
  return graph.type(value).dims() == 1 ? std::optional(bias) : std::nullopt;
}

// A transpose that leaves the last dim where it is.
bool keepsRows(const Node& node, int64_t dims) {
  const auto isLast = [&](int64_t dim) { return dim == -1 || dim == dims - 1; };
  if (node.is("aten::transpose.int"))
    return !isLast(node.constant(1).toInt()) && !isLast(node.constant(2).toInt());
  const Shape order = node.is("aten::permute") ? node.constant(1).toIntVector() : Shape();
  return !order.empty() && isLast(order.back());
}

struct Product {
  int node = kNone;
  std::vector<int> sums;
};

// Follows `value` back through steps that commute with adding a bias, and that nothing else looks at.
std::optional<Product> findProduct(const Rewrite& graph, int value, int64_t width) {
  Product found;
  for (;;) {
    const Type& type = graph.type(value);
    const int n = graph.producer(value);
    if (n == kNone || type.dims() == 0 || type.sizes.back() != width || !at::isFloatingType(type.dtype))
      return std::nullopt;
    const Node& node = graph[n];
    if (node.is("aten::mm")) return found.node = n, found;
    const bool scatters = node.is("shardwright::reduce_scatter") &&
                          c10::maybe_wrap_dim(node.constant(3).toInt(), type.dims()) != type.dims() - 1;
    if (scatters || node.is("shardwright::all_reduce")) {
      found.sums.push_back(n);
    } else if (!node.isReshape() && !node.isCast() && !node.is("aten::clone") &&
               !keepsRows(node, type.dims())) {
      return std::nullopt;
    }
    value = node.operand(0);
    if (value == kNone || !graph.isUsedOnce(value)) return std::nullopt;
  }
}

bool promote(Rewrite& graph, int add, int side) {
  const int sum = graph[add].operand(side), addend = graph[add].operand(1 - side),
            result = graph[add].result();
  if (sum == kNone || addend == kNone) return false;
  const Type& type = graph.type(sum);
  // After an addition in place, the later users of the sum want the bias in it.
  const bool alone = result == kNone ? graph.users(sum).front() == add : graph.isUsedOnce(sum);
  if (!alone || type.dims() == 0) return false;
  const Type& wanted = result == kNone ? type : graph.type(result);
  if (!wanted.matches({wanted.dtype, type.sizes, type.strides})) return false;
  const auto bias = findBias(graph, addend, type.sizes.back());
  const auto product = bias ? findProduct(graph, sum, type.sizes.back()) : std::nullopt;
  if (!product || graph[product->node].backward) return false;
  const Type &given = graph.type(bias->input), &made = graph.type(graph[product->node].result());
  if (given.exact && c10::promoteTypes(given.dtype, made.dtype) != made.dtype) return false;

  bool adds = !bias->elsewhere;
  for (const int n : product->sums) {
    const Axis& axis = axisOf(graph[n].constant(1).toStringRef(), graph[n].constant(2).toStringRef());
    if (bias->elsewhere || std::ranges::count(given.varies, axis.name) > 0) return false;
    adds &= axis.coordinate == 0;
  }
  for (const int n : product->sums) graph[n].history = c10::get_hash(graph[n].history, 1);

  const int at = product->node, rows = graph[at].result();
  const int weight = graph.emitTranspose(at, graph[at].operand(1));
  const int cast = adds ? graph.emitCast(at, bias->input, made.dtype) : kNone;
  graph.emit(at, "shardwright::fused_linear", {graph[at].args[0], Argument::of(weight), Argument::of(cast)},
             {rows});
  graph.erase(at);
  graph.erase(add);
  if (wanted.dtype != type.dtype) {
    graph.emitCast(add, sum, wanted.dtype, result);
  } else if (result != kNone) {
    graph.replace(result, sum);
  }
  return true;
}

}  // namespace

void promoteLinear(Graph& whole) {
  Rewrite graph(whole);
  for (int n = 0; n < graph.end(false); ++n) {
    const bool inPlace = graph[n].is("aten::add_.Tensor");
    if (!(inPlace || graph[n].is("aten::add.Tensor")) || !isNumber(graph[n].constant(2), 1)) continue;
    if (!promote(graph, n, 0) && !inPlace) promote(graph, n, 1);
  }
  graph.commit();
}

}  // namespace shardwright::passes
