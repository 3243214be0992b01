// Builds a graph from the operators that run on this thread.
#pragma once

#include <map>

#include "passes/runtime/executor.h"
#include "plugin/comm/recording.h"

namespace shardwright::passes {

/// A tensor is known by its storage and its place in it, which survive autograd's shallow copies. A recording
/// leaves no trace: what it writes to its inputs is undone when it ends, and custom operators do not run.
class Recorder final {
 public:
  enum class Level : uint8_t {
    Global,  ///< Operators on sharded tensors, as one device would run them.
    Rank,    ///< The local operators and collectives that those turn into.
  };

  /// No two inputs may share a storage. They are plain at the level of a rank.
  Recorder(Level level, const Tensors& inputs);
  ~Recorder();
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;

  Graph& graph() { return graph_; }
  /// Why the graph would not do what ran, or empty.
  const std::string& refusal() const { return refusal_; }
  bool metError() const { return running_ && !backward_; }
  /// Declares a tensor that comes from outside on each run.
  int declare(const Tensor& tensor);
  int valueFor(const Tensor& tensor);
  void startBackward() { backward_ = true; }

  void record(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack);
  void cannotRecord(const std::string& what);

 private:
  struct Memory {
    /// Keeps the address from being used again, but not the data alive.
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    int root = kNone;
    int64_t offset = 0;
    std::map<Shape, int> views;
    /// Its contents depend on the inputs or on chance.
    bool varies = false;
    /// They follow from the made-up results of a custom operator.
    bool invented = false;
    /// It belongs to the caller, and `saved` tells whether its first contents have been put aside.
    bool outside = false, saved = false;
    /// The at::empty that made it, until an operator touches it.
    int blank = kNone;
  };

  Memory* memoryOf(const Tensor& tensor);
  int define(const Tensor& tensor, bool varies);
  int importConstant(const Tensor& tensor);
  bool unfolds(const c10::OperatorHandle& op, c10::DispatchKeySet keys) const;
  Argument argumentFor(const IValue& value, const c10::Argument& formal);
  bool copiesIntoBlank(const Node& node, const Stack& arguments);
  void fillIfBlank(const Tensor& tensor, bool overwritten);
  void prepareWrite(const Tensor& tensor);
  void check(const Node& node, const Stack& arguments, const IValue* results, bool varies);
  void run(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack, bool invented = false);
  void append(Node node);

  Level level_;
  Graph graph_;
  std::unordered_map<const c10::StorageImpl*, Memory> memories_;
  std::vector<std::pair<Tensor, Tensor>> undo_;
  std::string refusal_;
  bool backward_ = false;
  /// Stays set if a kernel raises on true values.
  bool running_ = false, savedUnseen_ = false;
};

}  // namespace shardwright::passes
