// Gives a graph the messages that eager code sends for bundles of `F` parameters: one gather for each, a
// block ahead of its use, and one reduce-scatter for its gradients.
#include <map>

#include "passes/ir/rewrite.h"
#include "passes/transforms/passes.h"
#include "plugin/comm/parcels.h"
#include "plugin/comm/subject.h"

namespace shardwright::passes {
namespace {

// Whether the collective cuts its dim as torch.chunk does, and nothing disturbs its operand or its result.
bool canJoinBundle(const Rewrite& graph, int n) {
  const Node& node = graph[n];
  return !node.starts && node.result() != kNone && node.operand(0) != kNone &&
         node.constant(4).toListRef().empty() && graph.lastWrite(node.operand(0)) < n &&
         graph.lastWrite(node.result()) == kNone && graph.type(node.result()).isContiguous();
}

int beforeCasts(const Rewrite& graph, int value) {
  while (graph.producer(value) != kNone && graph.lastWrite(value) == kNone &&
         graph[graph.producer(value)].isCast())
    value = graph[graph.producer(value)].operand(0);
  return value;
}

// A parameter, and the dtype in which it travels.
using Wish = std::pair<int, at::ScalarType>;

struct Gathers {
  int bundle;
  bool backward;
  /// The nodes that gather each wish, and the value that will stand for them all.
  std::map<Wish, std::pair<std::vector<int>, int>> wishes;
  int first;
};

std::vector<Gathers> findGathers(const Rewrite& graph) {
  std::vector<Gathers> found;
  std::map<std::pair<int, bool>, size_t> places;
  for (int n = 0; n < graph.size(); ++n) {
    const Node& node = graph[n];
    if (!node.is("shardwright::all_gather") || !canJoinBundle(graph, n) || graph.escapes(node.result()))
      continue;
    const int parameter = beforeCasts(graph, node.operand(0)), bundle = graph.type(parameter).bundle;
    if (bundle == 0 || graph.producer(parameter) != kNone || graph.lastWrite(parameter) != kNone) continue;
    const auto [place, fresh] = places.try_emplace({bundle, node.backward}, found.size());
    if (fresh) found.push_back({bundle, node.backward, {}, n});
    Gathers& own = found[place->second];
    const Wish wish{parameter, graph.type(node.result()).dtype};
    if (node.constant(2) == graph[own.first].constant(2))
      own.wishes.try_emplace(wish, std::vector<int>(), node.result()).first->second.first.push_back(n);
  }
  return found;
}

void replaceGathers(Rewrite& graph, const std::vector<int>& nodes, int by) {
  for (const int n : nodes) {
    if (graph[n].result() != by) graph.replace(graph[n].result(), by);
    graph.erase(n);
  }
}

// The gather goes before node `ahead`, and the opening of its message before its first use.
void mergeGathers(Rewrite& graph, const Gathers& gathers, int ahead) {
  const Node& first = graph[gathers.first];
  const Axis& axis = first.axis();
  Argument pieces{Argument::Kind::List};
  Shape dims, sizes, dtypes;
  Values wholes;
  std::vector<Parcel> parcels;
  uint64_t history = 0;
  for (const auto& [wish, gathered] : gathers.wishes) {
    const auto& [nodes, whole] = gathered;
    const Shape& shape = graph.type(whole).sizes;
    pieces.values.push_back(wish.first);
    dims.push_back(c10::maybe_wrap_dim(graph[nodes[0]].constant(3).toInt(), std::ssize(shape)));
    sizes.push_back(shape[dims.back()]);
    dtypes.push_back(static_cast<int64_t>(wish.second));
    parcels.push_back({shape, dims.back(), Split::chunk(sizes.back(), axis.size), wish.second});
    wholes.push_back(whole);
    for (const int n : nodes) history = mixed(history, graph[n].history);
    replaceGathers(graph, nodes, whole);
  }
  const int message = graph.add(Type::dense(at::kByte, {gatheredBytes(parcels, axis.size)}));
  Arguments arguments{pieces,
                      first.args[1],
                      first.args[2],
                      Argument::fixed(dims),
                      Argument::fixed(sizes),
                      Argument::fixed(dtypes)};
  Node gather = makeNode("shardwright::all_gather_many", arguments, {message});
  gather.backward = gathers.backward;
  gather.history = history;
  graph.insert(ahead, std::move(gather));
  arguments.insert(arguments.begin(), Argument::of(message));
  graph.emit(gathers.first, "shardwright::open_gathered", arguments, wholes);
}

void bundleGathers(Graph& whole) {
  Rewrite graph(whole);
  std::vector<Gathers> all = findGathers(graph);
  const bool hasBlock = std::ranges::any_of(all, [](const Gathers& own) { return own.bundle > 0; });
  std::map<Wish, int> kept;
  std::array<int, 2> before{kNone, kNone};
  for (Gathers& gathers : all) {
    // The parameters around the blocks stay gathered for backward, which begins with some of them.
    for (auto wish = gathers.wishes.begin();
         wish != gathers.wishes.end() && gathers.bundle < 0 && hasBlock;) {
      if (!gathers.backward) kept[wish->first] = wish->second.second;
      if (!gathers.backward || !kept.contains(wish->first)) {
        ++wish;
        continue;
      }
      replaceGathers(graph, wish->second.first, kept[wish->first]);
      wish = gathers.wishes.erase(wish);
    }
    if (gathers.wishes.size() < 2) continue;
    const int ahead = std::exchange(before[static_cast<int>(gathers.backward)], gathers.first);
    mergeGathers(graph, gathers, ahead == kNone ? gathers.first : ahead);
  }
  graph.commit();
  removeDead(whole);
}

void bundleScatters(Graph& whole) {
  sinkViews(whole);
  Rewrite graph(whole);
  std::map<std::string, std::vector<int>> bundles;
  for (size_t k = 0; k < whole.gradients.size(); ++k) {
    const int bundle = graph.type(whole.inputs[k]).bundle;
    const int n = bundle == 0 || whole.gradients[k] == kNone
                      ? kNone
                      : graph.producer(graph.storage(whole.gradients[k]));
    if (n != kNone && graph[n].is("shardwright::reduce_scatter") && canJoinBundle(graph, n))
      bundles[c10::str(bundle, graph[n].constant(2), graph[n].constant(5),
                       graph.type(graph[n].result()).dtype)]
          .push_back(n);
  }
  for (auto& [key, nodes] : bundles) {
    std::ranges::sort(nodes);
    const int last = nodes.back();
    std::erase_if(nodes, [&](int n) {
      return std::ranges::any_of(graph.users(graph[n].result()), [&](int user) { return user < last; });
    });
    if (nodes.size() < 2) continue;
    Argument addends{Argument::Kind::List};
    Shape dims;
    Values parts;
    uint64_t history = 0;
    for (const int n : nodes) {
      addends.values.push_back(graph[n].operand(0));
      dims.push_back(graph[n].constant(3).toInt());
      parts.push_back(graph[n].result());
      history = mixed(history, graph[n].history);
      graph.erase(n);
    }
    const Node& like = graph[last];
    Node merged = makeNode("shardwright::reduce_scatter_many",
                           {addends, like.args[1], like.args[2], Argument::fixed(dims), like.args[5]}, parts);
    merged.backward = true;
    merged.history = history;
    graph.insert(last, std::move(merged));
  }
  graph.commit();
}

}  // namespace

void bundleStored(Graph& graph) {
  if (std::ranges::none_of(graph.inputs, [&](int input) { return graph.types[input].bundle != 0; })) return;
  bundleGathers(graph);
  bundleScatters(graph);
}

}  // namespace shardwright::passes
