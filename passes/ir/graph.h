// A straight-line graph of dispatcher calls: a forward part, and the backward part that belongs to it.
#pragma once

#include <deque>

#include "plugin/layout/layout.h"
#include "plugin/rules/call.h"

namespace shardwright::passes {

/// Values are numbered. This number stands for an undefined tensor.
constexpr int kNone = -1;
/// Short lists lie inside their node. Passes then stream through a graph, which may be larger than the
/// caches.
using Values = c10::SmallVector<int, 2>;

struct Type {
  at::ScalarType dtype = at::kFloat;
  Shape sizes, strides;
  /// For an input: the mesh axes along which the ranks hold different data.
  std::vector<std::string> varies;
  /// For an input that is no learned weight, such as a mask: no pass may round it.
  bool exact = false;
  /// For an `F` parameter that is gathered with others: a number that they share, which is negative for those
  /// around the blocks. Otherwise 0.
  int bundle = 0;

  static Type of(const Tensor& tensor);
  static Type dense(at::ScalarType dtype, Shape sizes);
  int64_t dims() const { return std::ssize(sizes); }
  int64_t bytes() const { return product(sizes) * static_cast<int64_t>(c10::elementSize(dtype)); }
  bool isContiguous() const;
  /// Whether a tensor of one type can stand in for one of the other, even under a view.
  bool matches(const Type& other) const;
};

struct Argument {
  enum class Kind : uint8_t { Constant, Value, List, OptionalList };

  Kind kind = Kind::Constant;
  IValue constant;
  Values values;

  static Argument of(int value) { return value == kNone ? Argument{} : Argument{Kind::Value, {}, {value}}; }
  static Argument fixed(IValue constant) { return {Kind::Constant, std::move(constant)}; }
  int value() const { return kind == Kind::Value ? values[0] : kNone; }
};

using Arguments = c10::SmallVector<Argument, 3>;

struct Node {
  c10::OperatorHandle op;
  Arguments args;
  /// One per tensor returned. An argument that is handed back keeps its number, and has kNone here.
  Values results;
  bool backward = false;
  /// A collective that only starts here. A `wait` on its results must come before their first use.
  bool starts = false;
  /// For a collective: what has been done to it. Ranks compare this to see that they rewrote alike.
  uint64_t history = 0;

  /// `name` is like "aten::mm" or "aten::add.Tensor".
  bool is(std::string_view name) const;
  int operand(size_t k) const { return args[k].value(); }
  const IValue& constant(size_t k) const { return args[k].constant; }
  int result() const { return results.empty() ? kNone : results[0]; }
  /// For a collective.
  const Axis& axis() const { return axisOf(constant(1).toStringRef(), constant(2).toStringRef()); }

  bool isView() const;
  /// A view that keeps the elements in row-major order.
  bool isReshape() const;
  /// A change of dtype and nothing else.
  bool isCast() const;
  bool isCollective() const;
  bool isRandom() const;
  /// An operator from outside ATen and this library, which may do anything.
  bool isOpaque() const;
  bool writes(size_t arg) const;

  template <class F>
  void forEachUse(const F& f) const {
    for (const Argument& arg : args)
      for (const int value : arg.values)
        if (value != kNone) f(value);
  }
};

struct Graph {
  /// References stay valid as it grows.
  std::deque<Type> types;
  std::vector<Node> nodes;
  std::vector<int> inputs, outputs;
  /// One per output and one per input, or kNone. Both are empty if there is no backward part.
  std::vector<int> cotangents, gradients;
  /// Tensors from outside, which the graph reads but never writes.
  std::vector<std::pair<int, Tensor>> constants;

  int add(Type type);
  /// For each node, and for the end, the number of collectives before it.
  Shape collectivesBefore() const;
  /// Throws unless each value is defined once, before its uses, and each start is waited for in time.
  void verify() const;
};

c10::OperatorHandle findOperator(std::string_view name);
/// Arguments that are left out take their defaults.
Node makeNode(std::string_view name, Arguments args, Values results);

/// The graph as text that parseGraph reads back. docs/internals/graphs.md describes the format.
std::string graphText(const Graph& graph);
/// Constants come back undefined.
Graph parseGraph(std::string_view text);

}  // namespace shardwright::passes
