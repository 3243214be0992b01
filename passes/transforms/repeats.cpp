// The passes that do nothing twice.
#include <numeric>

#include "passes/ir/rewrite.h"
#include "passes/transforms/passes.h"
#include "plugin/comm/subject.h"

namespace shardwright::passes {
namespace {

// A value may have thousands of views. Only the latest are compared, which keeps the time linear.
constexpr size_t kMostCalls = 32;
// A shared result lives until its last use.
constexpr int64_t kMostSharedBytes = 1 << 20;

bool isSameConstant(const IValue& a, const IValue& b) {
  return !a.isTensor() && a == b &&
         (!a.isDouble() || std::signbit(a.toDouble()) == std::signbit(b.toDouble()));
}

// Finds the calls that give what an earlier one gave.
class Repeats {
 public:
  Repeats(const Rewrite& graph, size_t values) : graph_(graph), same_(values), seen_(values + 1) {
    std::iota(same_.begin(), same_.end(), 0);
  }

  // The earlier call that node `n` repeats, or kNone. Ask in the graph's order, for calls without effects.
  int originalOf(int n) {
    const Node& node = graph_[n];
    if (node.results.size() != 1 || node.result() == kNone || node.starts) return kNone;
    bool changes = graph_.lastWrite(node.result()) > n;
    int key = kNone;
    node.forEachUse([&](int value) {
      changes |= graph_.lastWrite(value) > n;
      key = std::max(key, same_[value]);
    });
    if (changes) return kNone;
    Values& calls = seen_[key + 1];
    const auto* first = std::ranges::find_if(calls, [&](int k) { return isSameCall(graph_[k], node); });
    if (first != calls.end()) {
      same_[node.result()] = graph_[*first].result();
      return *first;
    }
    if (calls.size() == kMostCalls) calls.erase(calls.begin());
    calls.push_back(n);
    return kNone;
  }

 private:
  bool isSameCall(const Node& a, const Node& b) const {
    const auto first = [&](int value) { return value == kNone ? kNone : same_[value]; };
    return a.op == b.op && a.backward == b.backward &&
           std::ranges::equal(a.args, b.args, [&](const Argument& x, const Argument& y) {
             return std::ranges::equal(x.values, y.values, {}, first, first) &&
                    isSameConstant(x.constant, y.constant);
           });
  }

  const Rewrite& graph_;
  // For each value, the first one like it, and the distinct calls of which it is the latest operand.
  std::vector<int> same_;
  std::vector<Values> seen_;
};

// Whether backward reads it, or a view of it, so that it lasts through forward anyway.
bool isSaved(const Rewrite& graph, int value, int depth = 2) {
  return std::ranges::any_of(graph.users(value), [&](int n) {
    const Node& user = graph[n];
    return user.backward ||
           (depth > 0 && user.isView() && user.result() != kNone && isSaved(graph, user.result(), depth - 1));
  });
}

bool isShareable(const Rewrite& graph, const Node& node) {
  const int result = node.result();
  if (result == kNone || !node.op.operator_name().name.starts_with("aten::") || node.isRandom()) return false;
  for (size_t k = 0; k < node.args.size(); ++k)
    if (node.writes(k)) return false;
  return !graph.escapes(result) && !graph.isRestrided(result) &&
         (node.isView() || graph.type(result).bytes() <= kMostSharedBytes ||
          (!node.backward && isSaved(graph, result)));
}

}  // namespace

void dropRepeats(Graph& whole) {
  Rewrite graph(whole);
  Repeats repeats(graph, whole.types.size());
  for (int n = 0; n < graph.size(); ++n) {
    const Node& node = graph[n];
    const bool sends = node.isCollective();
    if (!(sends || node.isView() || node.isCast()) || node.result() == kNone) continue;
    if (sends && graph.escapes(node.result())) continue;
    const int first = repeats.originalOf(n);
    if (first == kNone || !sends) continue;
    graph[first].history = mixed(graph[first].history, node.history);
    graph.replace(node.result(), graph[first].result());
    graph.erase(n);
  }
  graph.commit();
  removeDead(whole, true);
}

void shareResults(Graph& whole) {
  Rewrite graph(whole);
  Repeats repeats(graph, whole.types.size());
  for (int n = 0; n < graph.size(); ++n) {
    const Node& node = graph[n];
    const int first = isShareable(graph, node) ? repeats.originalOf(n) : kNone;
    // A view would keep all that it is a view of alive.
    if (first == kNone || node.isView()) continue;
    graph.replace(node.result(), graph[first].result());
    graph.erase(n);
  }
  graph.commit();
}

}  // namespace shardwright::passes
