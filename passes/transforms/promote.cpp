// Fused linear promotion: a bias that is added after a product, or after the product's sum over ranks, moves
// into the product. Only the first rank of a summed axis adds it. The backward part stays as it is.
#include "passes/ir/product.h"
#include "passes/transforms/passes.h"
#include "plugin/comm/subject.h"

namespace shardwright::passes {
namespace {

struct Bias {
  int input = kNone;
  /// The eager rules have given the bias to another rank already, and this one adds zeros.
  bool elsewhere = false;
  /// The dim of the sum along which it runs.
  int64_t dim = 0;
};

// A vector from outside, as long as one dim of the sum that it is added to.
std::optional<Bias> findBias(const Rewrite& graph, int value, const Type& sum) {
  if (const int n = graph.producer(value); n != kNone && graph[n].is("aten::expand"))
    value = graph[n].operand(0);
  if (value == kNone || graph.type(value).dims() == 0) return std::nullopt;
  const Shape& sizes = graph.type(value).sizes;
  const auto longest = std::ranges::max_element(sizes.rbegin(), sizes.rend());
  Bias bias{.dim = sum.dims() - 1 - (longest - sizes.rbegin())};
  const int64_t width = *longest;
  if (bias.dim < 0 || sum.sizes[bias.dim] != width) return std::nullopt;
  for (;; value = graph[graph.producer(value)].operand(0)) {
    if (value == kNone) return std::nullopt;
    const Type& type = graph.type(value);
    if (product(type.sizes) != width || !at::isFloatingType(type.dtype) || graph.lastWrite(value) != kNone)
      return std::nullopt;
    if (graph.producer(value) == kNone) break;
    const Node& node = graph[graph.producer(value)];
    bias.elsewhere |= node.is("aten::zeros_like");
    if (!node.isReshape() && !node.isCast() && !node.is("aten::zeros_like")) return std::nullopt;
  }
  bias.input = value;
  return graph.type(value).dims() == 1 ? std::optional(bias) : std::nullopt;
}

// The dim of a reshape's operand that is `dim` of its result.
std::optional<int64_t> dimBeforeReshape(const Type& operand, const Type& result, int64_t dim) {
  for (int64_t d = operand.dims() - 1; d >= 0; --d)
    if (operand.sizes[d] == result.sizes[dim] &&
        product(operand.sizes, d + 1) == product(result.sizes, dim + 1))
      return d;
  return std::nullopt;
}

// The operand's dim that a transpose puts at `dim`, or nothing for another operator.
std::optional<int64_t> dimBefore(const Node& node, int64_t dim, int64_t dims) {
  const auto wrapped = [&](int64_t given) { return c10::maybe_wrap_dim(given, dims); };
  if (node.is("aten::permute")) return wrapped(node.constant(1).toIntVector().at(dim));
  if (node.is("aten::t")) return dims - 1 - dim;
  if (!node.is("aten::transpose.int")) return std::nullopt;
  const int64_t a = wrapped(node.constant(1).toInt()), b = wrapped(node.constant(2).toInt());
  return dim == a ? b : dim == b ? a : dim;
}

// A bmm with one matrix for the whole batch, which einsum makes, and matmul of rows that are not contiguous.
bool sharesWeight(const Rewrite& graph, const Node& node) {
  if (!node.is("aten::bmm") || node.operand(0) == kNone || node.operand(1) == kNone) return false;
  const Type& weights = graph.type(node.operand(1));
  return weights.dims() == 3 && graph.type(node.operand(0)).dims() == 3 &&
         (weights.sizes[0] == 1 || (weights.sizes[0] > 1 && weights.strides[0] == 0));
}

struct Product {
  int node = kNone;
  std::vector<int> sums;
  /// The weight is the left operand, so the bias has an element for each row.
  bool byRows = false;
};

// Follows `value` back through steps that commute with adding a bias, and that nothing else looks at.
std::optional<Product> findProduct(const Rewrite& graph, int value, int64_t dim) {
  Product found;
  for (;;) {
    const Type& type = graph.type(value);
    const int n = graph.producer(value);
    if (n == kNone || !at::isFloatingType(type.dtype)) return std::nullopt;
    const Node& node = graph[n];
    if (node.is("aten::mm") || sharesWeight(graph, node)) {
      found.byRows = dim != type.dims() - 1;
      if (type.dims() == 3 && (found.byRows || !type.isContiguous())) return std::nullopt;
      return found.node = n, found;
    }
    value = node.args.empty() ? kNone : node.operand(0);
    if (value == kNone || !graph.isUsedOnce(value)) return std::nullopt;
    const bool scatters = node.is("shardwright::reduce_scatter") &&
                          c10::maybe_wrap_dim(node.constant(3).toInt(), type.dims()) != dim;
    if (scatters || node.is("shardwright::all_reduce")) {
      found.sums.push_back(n);
    } else if (!node.isCast() && !node.is("aten::clone")) {
      const std::optional<int64_t> before = node.isReshape() ? dimBeforeReshape(graph.type(value), type, dim)
                                                             : dimBefore(node, dim, type.dims());
      if (!before) return std::nullopt;
      dim = *before;
    }
  }
}

// The operands of such a bmm as two matrices, made before it.
std::pair<int, int> flattenBatch(Rewrite& graph, int bmm) {
  int input = graph[bmm].operand(0);
  const Type &rows = graph.type(input), &weights = graph.type(graph[bmm].operand(1));
  if (!rows.isContiguous())
    input =
        graph.emit(bmm, "aten::clone", {Argument::of(input), Argument::fixed(at::MemoryFormat::Contiguous)},
                   {graph.add(Type::dense(rows.dtype, rows.sizes))});
  input = graph.emitView(bmm, input, {rows.sizes[0] * rows.sizes[1], rows.sizes[2]});
  const Type matrix{
      weights.dtype, {weights.sizes[1], weights.sizes[2]}, {weights.strides[1], weights.strides[2]}};
  return {input,
          graph.emit(bmm, "aten::select.int", {graph[bmm].args[1], Argument::fixed(0), Argument::fixed(0)},
                     {graph.add(matrix)})};
}

// Puts a fused linear in the place of the product at node `n`. `bias` may be kNone.
void replaceProduct(Rewrite& graph, int n, int bias) {
  const bool batched = graph[n].is("aten::bmm");
  const int result = graph[n].result();
  const Type& made = graph.type(result);
  const auto [input, matrix] =
      batched ? flattenBatch(graph, n) : std::pair(graph[n].operand(0), graph[n].operand(1));
  const Linear linear{input, graph.emitTranspose(n, matrix),
                      bias == kNone ? kNone : graph.emitCast(n, bias, made.dtype)};
  if (batched) {
    graph.emitView(n, emitLinear(graph, n, linear), made.sizes, result);
  } else {
    graph.emit(n, "shardwright::fused_linear", linear.arguments(), {result});
  }
  graph.erase(n);
}

// The same for a bias that has an element for each row.
void addToRows(Rewrite& graph, int n, int bias) {
  if (bias == kNone) return;
  const Type& made = graph.type(graph[n].result());
  const int column = graph.emitView(n, graph.emitCast(n, bias, made.dtype), {made.sizes[0], 1});
  graph.emit(n, "aten::addmm", {Argument::of(column), graph[n].args[0], graph[n].args[1]},
             {graph[n].result()});
  graph.erase(n);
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
  const auto bias = findBias(graph, addend, type);
  const auto product = bias ? findProduct(graph, sum, bias->dim) : std::nullopt;
  if (!product || graph[product->node].backward) return false;
  const Type &given = graph.type(bias->input), &made = graph.type(graph[product->node].result());
  if (given.exact && c10::promoteTypes(given.dtype, made.dtype) != made.dtype) return false;

  bool adds = !bias->elsewhere;
  for (const int n : product->sums) {
    const Axis& axis = graph[n].axis();
    if (bias->elsewhere || std::ranges::count(given.varies, axis.name) > 0) return false;
    adds &= axis.coordinate == 0;
  }
  for (const int n : product->sums) graph[n].history = mixed(graph[n].history, 1);

  (product->byRows ? addToRows : replaceProduct)(graph, product->node, adds ? bias->input : kNone);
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
