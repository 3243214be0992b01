// One rank's forward graph with its share of the parameters, in a form that TorchScript can store.
#pragma once

#include "passes/runtime/compiled_function.h"
#include "passes/runtime/sized_graph.h"

namespace shardwright::passes {

class SavedRank final : public torch::CustomClassHolder {
 public:
  static constexpr int64_t kVersion = 3;
  /// The version, the mesh's name (empty for none), the rank's coordinates, the graph, and its constants.
  /// From version 2 on, the graph comes after two lines: a checksum of all the rest, and the save's id.
  /// From version 3 on, the parts for other sizes may follow it, each after a form feed: the placements of
  /// their inputs, and then the sized graphs.
  using State = std::tuple<int64_t, std::string, Shape, std::string, Tensors>;

  /// `arguments` and `results` list, in order, the step's inputs and outputs that the caller passes and gets.
  /// An argument that the step does not use is -1. All other inputs are stored. Every rank must call this.
  /// `sized` are the texts of graphs that take arguments like `given`, and then `stored`.
  SavedRank(const c10::intrusive_ptr<CompiledFunction>& step, const Tensors& inputs, const Shape& arguments,
            const Shape& results, const std::vector<std::string>& sized, const Tensors& given,
            const Tensors& stored);
  /// Refuses a later version, altered bytes, and another mesh or rank.
  explicit SavedRank(State state);

  State state() const;
  /// A random number that the ranks' files of one save share. It is 0 in version 1.
  int64_t saveId() const { return contents_.saveId; }
  /// Every rank's number, in the order of the mesh.
  Shape ofAllRanks(int64_t number) const;
  /// Takes this rank's pieces of the arguments. Refuses if another rank runs a file of another save.
  Tensors run(const Tensors& arguments) const;

  /// For a tracer: the graph for the example's shapes, behind one operator that checks all that run() does.
  /// If there are sized graphs, a call of runSized follows, whose results are dropped.
  Tensors runTraceably(const Tensors& arguments) const;
  /// That operator. Returns copies of the arguments, laid out as the inputs of the graph in `signature`.
  /// With sized graphs, a flag follows: whether all ranks have the example's shapes. Only then are they
  /// filled.
  static Tensors admit(at::TensorList arguments, const std::string& mesh, at::IntArrayRef coordinates,
                       int64_t saveId, const std::string& signature, at::TensorList constants,
                       const std::string& checksum);
  /// The operator for admitted arguments of other shapes. A tracer gets the example's result types, which are
  /// the inputs of the graph `results`. `checksum` is that of `parts`, which are as in State.
  static Tensors runSized(at::TensorList arguments, const std::string& mesh, bool communicates,
                          const std::string& results, const std::string& parts, at::TensorList constants,
                          const std::string& checksum);

 private:
  struct Contents {
    /// Null for none.
    const Mesh* mesh = nullptr;
    int64_t saveId = 0;
    std::string graph;
    Tensors constants;
    /// A line for each input of the sized graphs.
    std::string places;
    std::vector<SizedGraph> sized;

    static Contents of(const CompiledFunction& step, const Tensors& inputs, const Shape& arguments,
                       const Shape& results, const std::vector<std::string>& sized, const Tensors& given,
                       const Tensors& stored);
    static Contents of(State state);
    Graph parsed() const;
    std::string partsForOtherSizes() const;
    void readPartsForOtherSizes(std::string parts);
    /// The same for a package's, which come at every call. Those of recent packages keep their executors.
    void recallPartsForOtherSizes(const std::string& parts, const std::string& checksum);
  };

  explicit SavedRank(Contents contents);
  void readPlaces();
  /// Whether the arguments are as in the example on all ranks.
  bool areAsRecorded(const Tensors& pieces) const;
  Tensors runAtOtherSize(Tensors pieces) const;

  Contents contents_;
  Executor executor_;
  bool communicates_, takesOtherSizes_;
  /// For the sized graphs: each argument's placements, or nothing for a plain one; and their other inputs.
  std::vector<std::string> placements_;
  Tensors stored_;
};

}  // namespace shardwright::passes
