// Cuts a product and the large collective beside it into chunks, so that one chunk can travel while the next
// is computed. No dot product is cut, so results round as before.
#include "passes/ir/product.h"
#include "passes/transforms/passes.h"
#include "plugin/comm/subject.h"

namespace shardwright::passes {
namespace {

// A smaller message would be mostly latency, and more chunks would hide little more.
constexpr int64_t kChunkBytes = int64_t{1} << 20, kMostChunks = 4;

// The ranges into which `length` is cut for a message of that type, or none.
std::vector<Range> chunksOf(int64_t length, const Type& message) {
  const int64_t count = std::min({kMostChunks, length, message.bytes() / kChunkBytes});
  std::vector<Range> ranges;
  for (int64_t c = 0; c < count && count > 1; ++c)
    ranges.push_back({length * c / count, length * (c + 1) / count});
  return ranges;
}

int emitSlice(Rewrite& graph, int n, int value, int64_t dim, Range range) {
  if (value == kNone) return kNone;
  const Type& whole = graph.type(value);
  Type part{whole.dtype, whole.sizes, whole.strides};
  part.sizes[dim] = range.size();
  return graph.emit(
      n, "aten::slice.Tensor",
      {Argument::of(value), Argument::fixed(dim), Argument::fixed(range.begin), Argument::fixed(range.end)},
      {graph.add(std::move(part))});
}

// Collective `n` once more, on one chunk. Its result is `size` long in `dim`.
int emitAgain(Rewrite& graph, int n, int operand, int64_t dim, int64_t size) {
  Node node = graph[n];
  const Type& whole = graph.type(node.result());
  Shape sizes = whole.sizes;
  sizes[dim] = size;
  node.args[0] = Argument::of(operand);
  if (node.is("shardwright::all_gather")) node.args[5] = Argument::fixed(size);
  node.results = {graph.add(Type::dense(whole.dtype, std::move(sizes)))};
  node.history = mixed(mixed(node.history, dim), size);
  const int result = node.result();
  graph.insert(n, std::move(node));
  return result;
}

// `result` consists of `groups` equal runs, each of which is the same run of every chunk in turn.
void emitInterleaved(Rewrite& graph, int n, Values chunks, int64_t groups, int result) {
  const Type& type = graph.type(result);
  for (int& chunk : chunks)
    chunk = graph.emitView(n, chunk, {groups, product(graph.type(chunk).sizes) / groups});
  const int joined = graph.add(Type::dense(type.dtype, {groups, product(type.sizes) / groups}));
  graph.emit(n, "aten::cat", {{Argument::Kind::List, {}, std::move(chunks)}, Argument::fixed(1)}, {joined});
  graph.emitView(n, joined, type.sizes, result);
}

bool isCuttable(const Rewrite& graph, int n) {
  const Node& node = graph[n];
  return !graph.isErased(n) && !node.starts && node.operand(0) != kNone && node.result() != kNone &&
         graph.type(node.operand(0)).dims() > 1 && graph.type(node.operand(0)).isContiguous() &&
         graph.type(node.result()).isContiguous() && graph.type(node.result()).bytes() > 0;
}

// The dim that a gather or a scatter cuts.
int64_t cutDim(const Rewrite& graph, int n) {
  return c10::maybe_wrap_dim(graph[n].constant(3).toInt(), graph.type(graph[n].operand(0)).dims());
}

// product -> sum, by the product's columns, which the sum treats alike.
void chunkSum(Rewrite& graph, int n) {
  const int addend = graph[n].operand(0), sum = graph[n].result();
  const int maker = graph.producer(graph.beforeReshapes(addend));
  const Type& type = graph.type(addend);
  const int64_t last = type.dims() - 1, width = type.sizes[last];
  const std::vector<Range> ranges = chunksOf(width, type);
  if (ranges.empty() || !isLinear(graph, maker) || !graph.isOnlyPath(addend) ||
      graph[maker].backward != graph[n].backward || graph.type(graph[maker].result()).sizes[1] != width ||
      (graph[n].is("shardwright::reduce_scatter") && cutDim(graph, n) == last))
    return;
  bool steady = true;
  graph[maker].forEachUse([&](int value) { steady &= graph.lastWrite(value) < maker; });
  if (!steady) return;

  const Linear linear = linearOf(graph, maker, n);
  Values sums;
  for (const Range& range : ranges) {
    const int part = emitLinear(graph, n,
                                {linear.input, emitSlice(graph, n, linear.weight, 0, range),
                                 emitSlice(graph, n, linear.bias, 0, range)});
    Shape sizes = type.sizes;
    sizes[last] = range.size();
    sums.push_back(emitAgain(graph, n, graph.emitView(n, part, sizes), last, range.size()));
  }
  emitInterleaved(graph, n, sums, product(graph.type(sum).sizes) / width, sum);
  graph.erase(n);
}

// gather -> product `user`, by the rows that each rank has. It takes pieces of one size.
void chunkGather(Rewrite& graph, int n, int user) {
  const Node& gather = graph[n];
  const int piece = gather.operand(0), whole = gather.result(), result = graph[user].result();
  const Type& type = graph.type(whole);
  const int64_t dim = cutDim(graph, n), own = graph.type(piece).sizes[dim], depth = type.sizes.back();
  const int ranks = gather.axis().size;
  const std::vector<Range> ranges = chunksOf(own, type);
  const int input = inputOf(graph[user]);
  // The product moves up to the gather's place.
  bool ready = true;
  graph[user].forEachUse([&](int value) {
    ready &= graph.lastWrite(value) < n && (value == input || graph.producer(value) < n);
  });
  if (ranges.empty() || !ready || dim == type.dims() - 1 || own * ranks != type.sizes[dim] ||
      !gather.constant(4).toIntVector().empty() || graph.type(input).sizes[1] != depth ||
      gather.backward != graph[user].backward || graph.type(result).bytes() == 0)
    return;

  const Linear linear = linearOf(graph, user, n);
  Values slices, gathers, products;
  for (const Range& range : ranges) slices.push_back(emitSlice(graph, n, piece, dim, range));
  for (size_t c = 0; c < ranges.size(); ++c) {
    gathers.push_back(emitAgain(graph, n, slices[c], dim, ranges[c].size() * ranks));
    const int rows = graph.emitView(n, gathers[c], {product(graph.type(gathers[c]).sizes) / depth, depth});
    products.push_back(emitLinear(graph, n, {rows, linear.weight, linear.bias}));
  }
  const int64_t groups = product(type.sizes, 0, dim) * ranks;
  emitInterleaved(graph, n, products, groups, result);
  emitInterleaved(graph, n, gathers, groups, whole);
  graph.erase(n);
  graph.erase(user);
}

}  // namespace

void chunkProducts(Graph& whole) {
  Rewrite graph(whole);
  for (int n = 0; n < graph.size(); ++n) {
    if (graph[n].is("shardwright::all_reduce") || graph[n].is("shardwright::reduce_scatter")) {
      if (isCuttable(graph, n)) chunkSum(graph, n);
    } else if (isLinear(graph, n)) {
      const int maker = graph.producer(graph.beforeReshapes(inputOf(graph[n])));
      if (maker != kNone && graph[maker].is("shardwright::all_gather") && isCuttable(graph, maker))
        chunkGather(graph, maker, n);
    }
  }
  graph.commit();
}

}  // namespace shardwright::passes
