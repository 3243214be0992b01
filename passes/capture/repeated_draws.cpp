#include "passes/capture/repeated_draws.h"

#include <ATen/Context.h>
#include <torch/library.h>

#include "passes/ir/rewrite.h"

namespace shardwright::passes {
namespace {

Tensor generatorState(at::Device device) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::lock_guard lock(generator.mutex());
  return generator.get_state();
}

// Returns the state that it had.
Tensor swapGeneratorState(const Tensor& state, at::Device device) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::lock_guard lock(generator.mutex());
  Tensor before = generator.get_state();
  generator.set_state(state);
  return before;
}

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  const auto define = [&](const std::string& name, const char* rest, auto kernel) {
    m.def((name + rest).c_str(), {at::Tag::nondeterministic_seeded});
    m.impl(name.c_str(), c10::DispatchKey::CompositeExplicitAutograd, kernel);
  };
  define("generator_state", "(Device device) -> Tensor", generatorState);
  define("enter_draws", "(Tensor state, Device device) -> Tensor", swapGeneratorState);
  define("leave_draws", "(Tensor state, Device device) -> Tensor", swapGeneratorState);
}

}  // namespace

bool settleRepeatedDraws(Graph& whole) {
  Rewrite graph(whole);
  std::vector<int> open;
  int lastDraw = kNone;
  for (int n = 0; n < graph.size(); ++n) {
    if (graph[n].is("shardwright::enter_draws")) {
      open.push_back(n);
    } else if (graph[n].is("shardwright::leave_draws")) {
      if (lastDraw < open.back()) graph.erase(open.back()), graph.erase(n);
      open.pop_back();
    } else if (graph[n].isRandom() && !graph[n].is("shardwright::generator_state")) {
      if (graph[n].backward && open.empty()) return false;
      lastDraw = n;
    }
  }
  const auto isErased = [&](int n) { return graph.isErased(n); };
  for (int n = 0; n < graph.size(); ++n)
    if (graph[n].is("shardwright::generator_state") &&
        std::ranges::all_of(graph.users(graph[n].result()), isErased))
      graph.erase(n);
  graph.commit();
  return true;
}

}  // namespace shardwright::passes
