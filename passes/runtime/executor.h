// Running a rank's graph on plain tensors.
#pragma once

#include "passes/ir/graph.h"
#include "plugin/comm/in_flight.h"

namespace shardwright::passes {

using Tensors = std::vector<Tensor>;

class Executor {
 public:
  explicit Executor(Graph graph);

  const Graph& graph() const { return graph_; }
  /// The forward values that the backward part reads.
  const std::vector<int>& saved() const { return saved_; }

  /// Takes the inputs. Returns the outputs, and after them the saved values.
  Tensors forward(Tensors inputs) const { return endForward(beginForward(std::move(inputs))); }
  /// Takes the saved values, and after them the cotangents that exist. Returns the gradients that exist.
  Tensors backward(Tensors inputs) const { return end(backward_, beginBackward(std::move(inputs))); }

  /// A part that has run up to the node `next`.
  struct Progress {
    Tensors values;
    std::unordered_map<int, Deferral::Steps> started;
    size_t next = 0;
  };
  /// For a caller that runs a part bit by bit.
  Progress beginForward(Tensors inputs) const { return begin(forward_, std::move(inputs)); }
  Tensors endForward(Progress progress) const { return end(forward_, std::move(progress)); }
  Progress beginBackward(Tensors inputs) const { return begin(backward_, std::move(inputs)); }
  void advance(Progress& progress, size_t end) const;

 private:
  struct Part {
    std::vector<int> takes, gives;
    size_t begin = 0, end = 0;
  };

  /// A view whose geometry is known in advance, so that it needs no call.
  struct Alias {
    int operand, result;
    /// From the operand's.
    int64_t offset;
    at::DimVector operandSizes, operandStrides, sizes, strides;

    static std::optional<Alias> of(const Node& node, const Graph& graph);
    /// Undefined if the operand is no ordinary tensor with the strides that were expected.
    Tensor apply(const Tensor& source) const;
  };

  /// What has been found out about a node.
  struct Instruction {
    /// The values to free after it.
    Values dying;
    bool waits = false, opaque = false, collective = false;
    /// It is an all-reduce and the last use of its operand, in whose memory it may therefore sum.
    bool endsInSum = false;
    std::optional<Alias> alias;
  };

  void call(size_t n, Progress& progress, Stack& stack) const;
  void findLastUses(const Part& part);
  Progress begin(const Part& part, Tensors inputs) const;
  Tensors end(const Part& part, Progress progress) const;

  Graph graph_;
  std::vector<int> saved_;
  Part forward_, backward_;
  std::vector<Instruction> instructions_;
};

/// The node's operator with the tensor `tensorOf(value)` for each value.
template <class F>
void pushArguments(const Node& node, Stack& stack, const F& tensorOf) {
  for (const Argument& arg : node.args) {
    if (arg.kind == Argument::Kind::Constant) {
      stack.push_back(arg.constant);
    } else if (arg.kind == Argument::Kind::Value) {
      stack.emplace_back(tensorOf(arg.values[0]));
    } else if (arg.kind == Argument::Kind::List) {
      c10::List<Tensor> list;
      for (const int value : arg.values) list.push_back(value == kNone ? Tensor() : tensorOf(value));
      stack.emplace_back(std::move(list));
    } else {
      c10::List<std::optional<Tensor>> list;
      for (const int value : arg.values)
        list.push_back(value == kNone ? std::nullopt : std::optional(tensorOf(value)));
      stack.emplace_back(std::move(list));
    }
  }
}

/// Calls f on each tensor among a call's results, in the order of Node::results. Some may be undefined.
template <class F>
void forEachResult(const IValue& result, const F& f) {
  if (result.isTensor()) {
    f(result.toTensor());
  } else if (result.isNone()) {
    f(Tensor());
  } else if (result.isList()) {
    for (const IValue& element : result.toListRef()) forEachResult(element, f);
  }
}

}  // namespace shardwright::passes
