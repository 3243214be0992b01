// The passes that hide latency: small sums travel together, and collectives run beside computation.
#include <map>

#include "passes/ir/rewrite.h"
#include "passes/transforms/passes.h"
#include "plugin/comm/subject.h"

namespace shardwright::passes {
namespace {

// A sum up to the first size is copied into a shared message of up to the second.
constexpr int64_t kSmallSumBytes = int64_t{1} << 20, kMergedBytes = int64_t{8} << 20;

// The first node that needs the value, or the end of the part that node `n` is in.
int firstUse(const Rewrite& graph, int n, int value) {
  const int end = graph.end(graph[n].backward);
  return value == kNone || graph.users(value).empty() ? end : std::min(end, graph.users(value).front());
}

// The first position at which the operands of collective `n` have their final values.
int readyAt(const Rewrite& graph, int n) {
  int ready = graph.begin(graph[n].backward);
  graph[n].forEachUse([&](int value) {
    const int maker = graph.producer(value);
    // A collective that feeds this one may itself move.
    ready = std::max(
        {ready, maker != kNone && graph[maker].isCollective() ? n : maker + 1, graph.lastWrite(value) + 1});
  });
  return ready;
}

struct Bucket {
  std::vector<int> members;
  int64_t bytes = 0;
  /// The merged sum must run before this node.
  int deadline = INT_MAX;
};

void mergeBucket(Rewrite& graph, const Bucket& bucket) {
  if (bucket.members.size() < 2) return;
  const Node& first = graph[bucket.members[0]];
  Node merged = makeNode("shardwright::all_reduce_many",
                         {{Argument::Kind::List}, first.args[1], first.args[2], first.args[3]}, {});
  merged.backward = first.backward;
  for (const int n : bucket.members) {
    merged.args[0].values.push_back(graph[n].operand(0));
    merged.results.push_back(graph[n].result());
    merged.history = mixed(merged.history, graph[n].history);
    graph.erase(n);
  }
  graph.insert(std::min(bucket.members.back(), bucket.deadline), std::move(merged));
}

}  // namespace

void sinkViews(Graph& whole) {
  Rewrite graph(whole);
  std::vector<int> places(graph.size(), kNone);
  for (int n = graph.size() - 1; n >= 0; --n) {
    const Node& node = graph[n];
    if (!node.isView() || node.results.size() != 1 || node.result() == kNone ||
        graph.isOutside(node.result()) || !graph[graph.producer(graph.storage(node.result()))].isCollective())
      continue;
    places[n] = graph.end(node.backward);
    for (const int user : graph.users(node.result()))
      places[n] = std::min(places[n], places[user] == kNone ? user : places[user]);
  }
  for (int n = 0; n < graph.size(); ++n) {
    if (places[n] == kNone) continue;
    graph.insert(places[n], graph[n]);
    graph.erase(n);
  }
  graph.commit();
}

void mergeSums(Graph& whole) {
  sinkViews(whole);
  Rewrite graph(whole);
  std::map<std::string, Bucket> open;
  const auto closeAll = [&] {
    for (const auto& entry : std::exchange(open, {})) mergeBucket(graph, entry.second);
  };
  int barrier = 0;
  for (int n = 0; n < graph.size(); ++n) {
    const Node& node = graph[n];
    if (node.isOpaque()) closeAll(), barrier = n + 1;
    if (!node.is("shardwright::all_reduce") || node.starts || node.operand(0) == kNone) continue;
    const Type& type = graph.type(node.operand(0));
    const int ready = std::max(readyAt(graph, n), barrier), maker = graph.producer(node.operand(0));
    if (type.bytes() > kSmallSumBytes || ready > n || (maker != kNone && graph[maker].isCollective()))
      continue;
    Bucket& bucket =
        open[c10::str(node.backward, node.constant(1), node.constant(2), node.constant(3), type.dtype)];
    if (ready > bucket.deadline || bucket.bytes + type.bytes() > kMergedBytes)
      mergeBucket(graph, std::exchange(bucket, {}));
    bucket.members.push_back(n);
    bucket.bytes += type.bytes();
    bucket.deadline = std::min(bucket.deadline, firstUse(graph, n, node.result()));
  }
  closeAll();
  graph.commit();
}

void overlap(Graph& whole) {
  sinkViews(whole);
  Rewrite graph(whole);
  std::vector<int> workBefore{0}, nextOpaque(graph.size() + 1, graph.size());
  for (const Node& node : whole.nodes) workBefore.push_back(workBefore.back() + (node.isView() ? 0 : 1));
  std::vector<int> nextScatter = nextOpaque;
  for (int n = graph.size() - 1; n >= 0; --n) {
    nextOpaque[n] = graph[n].isOpaque() ? n : nextOpaque[n + 1];
    nextScatter[n] = graph[n].is("shardwright::reduce_scatter_many") ? readyAt(graph, n) : nextScatter[n + 1];
  }

  // A collective starts no earlier than the place that the one before it had. That keeps their order the same
  // on all ranks, and the memory that early gathers hold small.
  int earliest = 0;
  for (int n = 0; n < graph.size(); ++n) {
    Node node = graph[n];
    if (!node.isCollective() && !node.isOpaque()) continue;
    // A bundle's gather has been put a block ahead already.
    const int ready = node.is("shardwright::all_gather_many") ? n : readyAt(graph, n);
    const int start = std::max(ready, std::exchange(earliest, n + 1));
    if (node.isOpaque() || node.starts || start > n || node.result() == kNone) continue;
    int wait = nextOpaque[n];
    // Until it is waited for, a scatter holds all that it sums.
    if (node.is("shardwright::reduce_scatter_many"))
      wait = std::min(wait, std::max(nextScatter[n + 1], n + 1));
    for (const int value : node.results) wait = std::min(wait, firstUse(graph, n, value));
    if (workBefore[wait] - workBefore[start] <= 1) continue;
    Node waiting = makeNode("shardwright::wait", {{Argument::Kind::List, {}, node.results}}, {});
    waiting.backward = node.backward;
    node.starts = true;
    graph.insert(start, std::move(node));
    graph.insert(wait, std::move(waiting));
    graph.erase(n);
  }
  graph.commit();
}

}  // namespace shardwright::passes
