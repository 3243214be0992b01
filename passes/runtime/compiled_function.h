// One compiled form of a straight-line function: for inputs of one signature, on this rank.
#pragma once

#include "passes/capture/recorder.h"
#include "passes/transforms/passes.h"
#include "plugin/tensor/tensor.h"

namespace shardwright::passes {

using MaybeTensors = std::vector<std::optional<Tensor>>;

/// Equal for calls that can share a step. It depends on global facts only, so ranks compile at the same
/// calls.
int64_t signatureOf(const Tensors& inputs);

/// What a sharded tensor becomes at the border of a graph.
Excerpt excerptOf(const Tensor& tensor);

/// The caller records by running its function on the stand-ins from begin(), and then calls endForward(),
/// endBackward() if there are cotangents, and finish(). Every rank must do so.
class CompiledFunction final : public torch::CustomClassHolder {
 public:
  explicit CompiledFunction(const Tensors& inputs);

  /// Returns stand-ins for the inputs. `global` records for layOut() instead.
  Tensors begin(const Tensors& inputs, bool global);
  /// Call after begin(). The gathered copies that parameters keep between calls become further inputs of the
  /// graph, after the others. Without this, the graph gathers at each use.
  void takeKeptCopies(const Tensors& inputs);
  /// Ends a global recording, and gives the free inputs the layouts that the others imply. Returns the graph
  /// and what changed, as text.
  std::string layOut(const Tensors& inputs, const Shape& free, bool wantsText);
  /// Expects the gradients that last came to `earlier`, in place of a guess.
  void learnFrom(const c10::intrusive_ptr<CompiledFunction>& earlier) { expected_ = earlier->expected_; }
  /// Returns a stand-in for each output's gradient, if it is expected to get one.
  MaybeTensors endForward(const Tensors& outputs);
  void endBackward(const MaybeTensors& gradients);
  /// Ends any recording. Returns why the function must run eagerly; if one rank has a cause, all do.
  std::string finish(std::string refusal, const std::vector<std::string>& passes, bool logs);
  void abandon();
  /// Whether the latest operator in forward raised, as it would have in eager code. It may have done so on
  /// this rank alone, so the caller must raise too, and not wait for the others in finish().
  bool metError() const { return recorder_ && recorder_->metError(); }

  /// The outputs, and what backward needs.
  std::tuple<Tensors, Tensors> forward(const Tensors& inputs) const;
  /// 0 if backward was recorded for these gradients, 1 if it needs other layouts, 2 if it needs other ones.
  int64_t mismatch(const MaybeTensors& gradients);
  MaybeTensors backward(Tensors saved, const MaybeTensors& gradients) const;

  /// The two above in three parts, for a caller that runs the graph by other means.
  Tensors inputPieces(const Tensors& inputs) const;
  std::tuple<Tensors, Tensors> wrapOutputs(const Tensors& inputs, Tensors results) const;
  Tensors cotangentPieces(const MaybeTensors& gradients) const;
  MaybeTensors wrapGradients(const Tensors& results) const;
  Tensor wrapGradient(size_t input, const Tensor& piece) const;

  /// For the scope in which a part runs on these inputs or cotangents.
  Subject subjectOf(const Tensors& operands, bool backward) const;

  /// Refuses plain inputs that differ between ranks, where they meet a model's tensors outside its call.
  void compareInputs(const Tensors& inputs) const;
  /// Whether the ranks must compare their generators before the forward part draws from them.
  bool sharesRandom(const Tensors& inputs) const;

  const Executor& executor() const;
  const Mesh& mesh() const { return *mesh_; }
  /// The mesh that the collectives use, which is another one if the function placed them by hand.
  const Mesh& communicatesOn() const { return *collectiveMesh_; }

  /// Positions of the inputs that the graph writes to.
  Shape written;
  /// Positions, among the inputs and then the outputs, of the tensors whose memory backward reads.
  Shape reread;
  /// Positions of the outputs that have no gradient.
  Shape constantOutputs;
  /// Empty if backward runs in one go.
  std::vector<Portion> portions;
  bool random = false;
  std::string log;

 private:
  /// How a piece becomes a tensor again. Without a layout it is plain.
  struct Form {
    LayoutPtr layout;
    at::DimVector strides;
    bool present = true, pinned = false, sharesMemory = false, learned = false;
    Excerpt excerpt = Excerpt::None;
    SumType sumType;
    /// For an output that is one of the inputs.
    int input = kNone;
    /// For an input: see Type::bundle.
    int bundle = 0;
  };

  struct KeptCopy {
    /// The parameter's position among the inputs.
    size_t input;
    LayoutPtr layout;
    at::ScalarType dtype;
    /// The node of the forward part before which it is fetched, so that later gathers run beside earlier
    /// nodes.
    size_t due = 0;

    Tensor fetch(const Tensor& parameter) const;
    bool operator==(const KeptCopy&) const = default;
  };

  Tensors ownPieces(const Tensors& inputs) const;
  void scheduleKeptCopies();
  void giveOwnMemory(Graph& graph, std::string& refusal) const;
  void studyEffects(Graph& graph, std::string& refusal);
  void describeInputs(Graph& graph) const;
  void findRereads();
  Recorder& recorder() const;

  const Mesh* mesh_;
  const Mesh* collectiveMesh_;
  /// Names this step, alike on all ranks.
  uint64_t label_ = 0;
  /// Around collectives on another mesh than the inputs', nothing says that plain tensors are replicated.
  bool byHand_ = false;
  std::vector<Form> inputs_, outputs_, cotangents_, gradients_, expected_;
  std::vector<KeptCopy> kept_;
  std::string cause_;
  std::vector<std::string> rewrites_;
  Tensors standIns_;
  std::unique_ptr<Recorder> recorder_;
  std::vector<std::pair<at::Generator, Tensor>> generators_;
  std::shared_ptr<void> sharedRandom_;
  std::optional<Executor> executor_;
};

/// One backward pass of a step that has portions.
class BackwardRun final : public torch::CustomClassHolder {
 public:
  BackwardRun(c10::intrusive_ptr<CompiledFunction> step, Tensors saved, const MaybeTensors& gradients);
  /// Runs the next portion, and returns the gradients of its inputs.
  Tensors next();

 private:
  c10::intrusive_ptr<CompiledFunction> step_;
  Executor::Progress progress_;
  Provenance provenance_;
  size_t done_ = 0;
};

}  // namespace shardwright::passes
