// Sharding propagation, one mesh axis at a time. A value's split is set at most once, so the work list runs
// dry in linear time. Operators that sum nothing go first; among the rest, those with the most bytes do.
#include <queue>

#include "passes/runtime/executor.h"
#include "passes/transforms/passes.h"
#include "plugin/layout/reshape.h"
#include "plugin/tensor/ghost.h"
#include "plugin/tensor/value.h"

namespace shardwright::passes {
namespace {

// An operator's rule in terms of the graph's values.
struct Ties {
  const Entry* view = nullptr;
  std::vector<std::pair<int, Dims>> values;
  bool sums = false;
};

Call callOf(const Node& node, const Graph& graph) {
  Call call{node.op};
  pushArguments(node, call.args, [&](int value) {
    const Type& type = graph.types[value];
    return ghostOf(type.sizes, type.strides, 0, type.dtype);
  });
  return call;
}

Ties tiesOf(const Node& node, const Graph& graph) {
  const Entry* entry = findEntry(node.op);
  if (entry == nullptr || entry->viewsStorage) return {};
  if (entry->view) return {entry};
  const Call call = callOf(node, graph);
  Rule rule(call);
  if (!rule.build(entry->factors())) return {};

  Ties ties;
  const auto tie = [&](int value, Dims dims) {
    if (value == kNone || dims.size() > graph.types[value].sizes.size()) return;
    for (Dim& dim : dims)
      if (dim.factor >= 0 && (dim.loose || !rule.canSplit(dim.factor))) dim = {};
    ties.values.emplace_back(value, std::move(dims));
  };
  for (const Operand& operand : rule.operands())
    if (const auto& values = node.args[operand.arg].values; !values.empty())
      tie(values[std::max(operand.element, 0)], operand.dims);
  for (size_t k = 0; k < node.results.size() && !rule.results().empty(); ++k)
    tie(node.results[k], rule.result(k).dims);
  ties.sums = std::ranges::any_of(rule.allFactors(), &Factor::sums);
  return ties;
}

class Propagation {
 public:
  Propagation(const Graph& graph, const Mesh& mesh, const std::vector<int64_t>& free)
      : graph_(graph),
        mesh_(mesh),
        touching_(graph.types.size()),
        ties_(graph.nodes.size()),
        fixed_(graph.types.size()) {
    for (const int value : graph.inputs) fixed_[value] = true;
    for (const auto& constant : graph.constants) fixed_[constant.first] = true;
    for (const int64_t k : free) fixed_[graph.inputs.at(k)] = false;
    for (int n = 0; n < std::ssize(graph.nodes); ++n) {
      const auto touch = [&](int value) {
        if (value != kNone) touching_[value].push_back(n);
      };
      graph.nodes[n].forEachUse(touch);
      std::ranges::for_each(graph.nodes[n].results, touch);
    }
  }

  void along(int axis, std::vector<LayoutPtr>& layouts) {
    axis_ = axis;
    splits_.assign(graph_.types.size(), {});
    for (int value = 0; value < std::ssize(layouts); ++value)
      if (const LayoutPtr& given = layouts[value];
          given && (*given)[axis].isSplit() && !(*given)[axis].stored && fixed_[value])
        set(value, (*given)[axis]);
    while (!work_.empty()) {
      const int n = -std::get<2>(work_.top());
      work_.pop();
      ties(n).view != nullptr ? throughView(n) : throughRule(n);
    }
    const std::vector<bool> moved = findMoved();
    std::vector<bool> keeps = fixed_;
    for (const int value : graph_.inputs) keeps[value] = keeps[value] || moved[value];
    for (int value = 0; value < std::ssize(layouts); ++value) {
      if (keeps[value] || !splits_[value].isSplit()) continue;
      if (!layouts[value]) layouts[value] = Layout::whole(mesh_, graph_.types[value].sizes);
      if ((*layouts[value])[axis].isWhole()) layouts[value] = layouts[value]->with(axis, splits_[value]);
    }
  }

 private:
  const Ties& ties(int n) {
    if (!ties_[n]) ties_[n] = tiesOf(graph_.nodes[n], graph_);
    return *ties_[n];
  }

  void set(int value, const Placement& split) {
    splits_[value] = split;
    for (const int n : touching_[value]) work_.emplace(!ties(n).sums, graph_.types[value].bytes(), -n);
  }

  void offer(int value, const Placement& split) {
    if (value != kNone && !fixed_[value] && split.isSplit() && !splits_[value].isSplit()) set(value, split);
  }

  LayoutPtr layoutWith(int value, const Placement& split) const {
    return Layout::whole(mesh_, graph_.types[value].sizes)->with(axis_, split);
  }

  // The results' splits if the source has `split`; none if the view would have to move it.
  Placements viewed(int n, const Placement& split) {
    const Node& node = graph_.nodes[n];
    const ViewPlanPtr plan =
        planView(*ties(n).view, callOf(node, graph_), layoutWith(node.operand(0), split), false, nullptr);
    Placements results;
    for (size_t k = 0; k < plan->outputs.size() && !plan->read; ++k)
      results.push_back((*plan->outputs[k].layout)[axis_]);
    return results;
  }

  void throughView(int n) {
    const Node& node = graph_.nodes[n];
    const int source = node.operand(0);
    if (splits_[source].isSplit()) {
      const auto open = [&](int value) { return value != kNone && !splits_[value].isSplit(); };
      if (std::ranges::none_of(node.results, open)) return;
      const Placements results = viewed(n, splits_[source]);
      for (size_t k = 0; k < results.size(); ++k) offer(node.results[k], results[k]);
      return;
    }
    Placements wanted;
    std::vector<Split> parts;
    for (const int value : node.results) {
      if (value == kNone || !splits_[value].isSplit()) return;
      wanted.push_back(splits_[value]);
      parts.push_back(splits_[value].split);
    }
    const Shape& shape = graph_.types[source].sizes;
    if (node.isReshape()) {
      const LayoutPtr result = layoutWith(node.result(), wanted[0]);
      if (const Reshape back = planReshape(result, shape); back.input == result)
        offer(source, (*back.output)[axis_]);
      return;
    }
    const Split joined = Split::concatenate(parts);
    for (int64_t d = 0; d < std::ssize(shape); ++d)
      if (const Placement guess = Placement::along(d, joined);
          shape[d] == joined.size() && viewed(n, guess) == wanted)
        return offer(source, guess);
  }

  // What a value needs to be if `option`, whose dim is a factor, is split.
  Placement needed(const std::pair<int, Dims>& tied, const Placement& option) const {
    const int d = option.isSplit() ? dimOf(tied.second, option.dim) : -1;
    if (d < 0) return {};
    Split split = option.split.scaled(tied.second[d].inner);
    return split.size() == graph_.types[tied.first].sizes[d] ? Placement::along(d, std::move(split))
                                                             : Placement{};
  }

  // The factor to split: the one under which the fewest bytes move.
  Placement winner(int n) {
    Placement best;
    int64_t fewest = INT64_MAX;
    for (const auto& [value, dims] : ties(n).values) {
      const Placement& own = splits_[value];
      if (!own.isSplit() || own.dim >= std::ssize(dims) || dims[own.dim].factor < 0) continue;
      const std::optional<Split> split = own.split.coarsened(dims[own.dim].inner);
      if (!split) continue;
      const Placement option = Placement::along(dims[own.dim].factor, *split);
      int64_t bytes = 0;
      for (const auto& tied : ties(n).values)
        if (splits_[tied.first].isSplit() && splits_[tied.first] != needed(tied, option))
          bytes += graph_.types[tied.first].bytes();
      if (bytes < fewest) std::tie(best, fewest) = std::pair(option, bytes);
    }
    return best;
  }

  void throughRule(int n) {
    const Placement option = winner(n);
    for (const auto& tied : ties(n).values) offer(tied.first, needed(tied, option));
  }

  // Values that some operator needs in another layout, and those that they are views or casts of.
  std::vector<bool> findMoved() {
    std::vector<bool> moved(graph_.types.size());
    for (int n = static_cast<int>(graph_.nodes.size()) - 1; n >= 0; --n) {
      const Node& node = graph_.nodes[n];
      if (!ties_[n]) continue;
      if (ties(n).view != nullptr || node.isCast()) {
        const auto lost = [&](int value) {
          return value != kNone && (moved[value] || !splits_[value].isSplit());
        };
        if (std::ranges::any_of(node.results, lost)) moved[node.operand(0)] = true;
        continue;
      }
      const Placement option = winner(n);
      node.forEachUse([&](int value) {
        const auto tied = std::ranges::find(ties(n).values, value, &std::pair<int, Dims>::first);
        if (tied == ties(n).values.end() || splits_[value] != needed(*tied, option)) moved[value] = true;
      });
    }
    return moved;
  }

  const Graph& graph_;
  const Mesh& mesh_;
  std::vector<std::vector<int>> touching_;
  std::vector<std::optional<Ties>> ties_;
  std::vector<bool> fixed_;
  int axis_ = 0;
  Placements splits_;
  std::priority_queue<std::tuple<bool, int64_t, int>> work_;
};

}  // namespace

void propagate(const Graph& graph, const Mesh& mesh, const std::vector<int64_t>& free,
               std::vector<LayoutPtr>& layouts) {
  Propagation propagation(graph, mesh, free);
  for (int axis = 0; axis < mesh.rank(); ++axis)
    if (mesh.axes[axis].size > 1) propagation.along(axis, layouts);
}

}  // namespace shardwright::passes
