// Which outputs of a compiled call have a gradient that the program will look at.
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "plugin/layout/error.h"
#include "plugin/operators.h"
#include "plugin/training/gradient.h"

namespace shardwright::passes {
namespace {

bool isWatched(torch::autograd::Node& node) {
  if (hasUsersHooks(node)) return true;
  const auto* wishes = torch::autograd::get_current_graph_task_exec_info();
  if (wishes == nullptr) return false;
  const auto wish = wishes->find(&node);
  return wish != wishes->end() && wish->second.captures_ != nullptr;
}

// The first edges of the node that backward is running lead to the nodes of the outputs `first`, and those of
// output k's to the nodes of `below[k]`. Returns the watched ones among all that are reached so.
Shape watchedBelow(const Shape& first, const std::vector<Shape>& below) {
  const auto current = torch::autograd::get_current_node();
  if (!current) refuse("watched_below was called outside backward. Call it from an autograd node.");
  std::vector<std::pair<torch::autograd::Node*, const Shape*>> todo{{current.get(), &first}};
  std::vector<bool> seen(below.size());
  Shape watched;
  while (!todo.empty()) {
    const auto [node, outputs] = todo.back();
    todo.pop_back();
    for (size_t edge = 0; edge < outputs->size(); ++edge) {
      const int64_t k = (*outputs)[edge];
      torch::autograd::Node* next = node->next_edges().at(edge).function.get();
      if (seen.at(k) || next == nullptr) continue;
      seen[k] = true;
      if (isWatched(*next)) watched.push_back(k);
      todo.emplace_back(next, &below[k]);
    }
  }
  return watched;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.def(conservative("watched_below(int[] first, int[][] below) -> int[]"), watchedBelow);
}

}  // namespace shardwright::passes
