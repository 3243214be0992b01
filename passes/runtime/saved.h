// One rank's forward graph with its share of the parameters, in a form that TorchScript can store.
#pragma once

#include "passes/runtime/compiled_function.h"

namespace shardwright::passes {

class SavedRank final : public torch::CustomClassHolder {
 public:
  static constexpr int64_t kVersion = 2;
  /// The version, the mesh's name (empty for none), the rank's coordinates, the graph, and its constants.
  /// From version 2 on, the graph comes after two lines: a checksum of all the rest, and the save's id.
  using State = std::tuple<int64_t, std::string, Shape, std::string, Tensors>;

  /// `arguments` and `results` list, in order, the step's inputs and outputs that the caller passes and gets.
  /// An argument that the step does not use is -1. All other inputs are stored. Every rank must call this.
  SavedRank(const c10::intrusive_ptr<CompiledFunction>& step, const Tensors& inputs, const Shape& arguments,
            const Shape& results);
  /// Refuses a later version, altered bytes, and another mesh or rank.
  explicit SavedRank(State state);

  State state() const;
  /// A random number that the ranks' files of one save share. It is 0 in version 1.
  int64_t saveId() const { return contents_.saveId; }
  /// Every rank's number, in the order of the mesh.
  Shape ofAllRanks(int64_t number) const;
  /// Takes this rank's pieces of the arguments. Refuses if another rank runs a file of another save.
  Tensors run(const Tensors& arguments) const;

 private:
  struct Contents {
    /// Null for none.
    const Mesh* mesh = nullptr;
    int64_t saveId = 0;
    std::string graph;
    Tensors constants;

    static Contents of(const CompiledFunction& step, const Tensors& inputs, const Shape& arguments,
                       const Shape& results);
    static Contents of(State state);
    Graph parsed() const;
  };

  explicit SavedRank(Contents contents);

  Contents contents_;
  Executor executor_;
  bool communicates_;
};

}  // namespace shardwright::passes
