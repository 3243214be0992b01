// One rank's forward graph with its share of the parameters, in a form that TorchScript can store.
#pragma once

#include "passes/runtime/compiled_function.h"

namespace shardwright::passes {

class SavedRank final : public torch::CustomClassHolder {
 public:
  static constexpr int64_t kVersion = 1;
  /// The version, the mesh's name (empty for none), the rank's coordinates, the graph, and its constants.
  using State = std::tuple<int64_t, std::string, Shape, std::string, Tensors>;

  /// `arguments` and `results` list, in order, the step's inputs and outputs that the caller passes and gets.
  /// An argument that the step does not use is -1. All other inputs are stored.
  SavedRank(const c10::intrusive_ptr<CompiledFunction>& step, const Tensors& inputs, const Shape& arguments,
            const Shape& results);
  /// Refuses another version, mesh or rank.
  explicit SavedRank(State state);

  const State& state() const { return state_; }
  /// Takes this rank's pieces of the arguments.
  Tensors run(const Tensors& arguments) const;

 private:
  State state_;
  Executor executor_;
};

}  // namespace shardwright::passes
