// What passes know about a graph, and how they change it.
#pragma once

#include "passes/ir/graph.h"

namespace shardwright::passes {

/// Facts describe the graph as it was at the start. Changes pile up until commit(), so a pass takes linear
/// time. Nodes are named by their position.
class Rewrite {
 public:
  explicit Rewrite(Graph& graph);

  int size() const { return static_cast<int>(graph_.nodes.size()); }
  Node& operator[](int n) const { return graph_.nodes.at(n); }
  const Type& type(int value) const { return graph_.types.at(value); }
  int add(Type type) { return graph_.add(std::move(type)); }
  /// Where the forward or the backward part begins and ends.
  int begin(bool backward) const { return backward ? forwardEnd_ : 0; }
  int end(bool backward) const { return backward ? size() : forwardEnd_; }

  /// kNone for what comes from outside.
  int producer(int value) const { return facts_.at(value).producer; }
  const Values& users(int value) const { return facts_.at(value).users; }
  /// Whether one argument of one node is all that reads the value.
  bool isUsedOnce(int value) const { return users(value).size() == 1 && !facts_.at(value).returned; }
  /// Whether that holds for what the value was reshaped from too.
  bool isOnlyPath(int value) const;
  /// The node of that name which alone reads node `n`'s result, in the same part. Otherwise kNone, as for an
  /// `n` of kNone, so that a chain needs one test.
  int soleUser(int n, std::string_view name) const;
  /// Of the first two operands of node `user`, the one that is not node `n`'s result.
  int otherOperand(int user, int n) const;
  /// The value that `value` is a view of, or itself.
  int storage(int value) const { return facts_.at(value).storage; }
  /// The same, through reshapes only.
  int beforeReshapes(int value) const;
  /// The last node that writes to the value's storage, or kNone.
  int lastWrite(int value) const { return facts_.at(storage(value)).lastWrite; }
  /// Whether the caller gets the value's storage, as an output or a gradient.
  bool escapes(int value) const { return facts_.at(storage(value)).escapes; }
  bool isOutside(int value) const { return producer(storage(value)) == kNone; }
  /// Whether some view of the storage depends on its exact strides.
  bool isRestrided(int value) const { return facts_.at(storage(value)).restrided; }

  /// Puts `node` before node `n`, and after what has been put there already.
  void insert(int n, Node node);
  /// Inserts a call, in the same part as node `n`, and returns its first result.
  int emit(int n, std::string_view name, Arguments args, Values results);
  int emitView(int n, int value, const Shape& sizes, int result = kNone);
  int emitCast(int n, int value, at::ScalarType dtype, int result = kNone);
  /// A matrix's transpose, which is the original if it was a transpose itself.
  int emitTranspose(int n, int value);
  void erase(int n) { erased_[n] = true; }
  bool isErased(int n) const { return erased_[n]; }
  void replace(int value, int by) { facts_.at(value).replacement = by; }
  bool isReplaced(int value) const {
    return value < std::ssize(facts_) && facts_[value].replacement != kNone;
  }
  void commit();

 private:
  struct Facts {
    int producer = kNone, storage = kNone, lastWrite = kNone, replacement = kNone;
    bool returned = false, escapes = false, restrided = false;
    Values users;
  };

  Graph& graph_;
  std::vector<Facts> facts_;
  int forwardEnd_ = 0;
  /// New nodes, and for each the position that it goes before and its own among them.
  std::vector<Node> inserted_;
  std::vector<std::pair<int, int>> places_;
  std::vector<bool> erased_;
};

/// Whether the argument is the number `number`.
bool isNumber(const IValue& argument, double number);

/// Drops what nothing needs. Collectives go only if asked for, since other ranks may need them.
void removeDead(Graph& graph, bool collectivesToo = false);

}  // namespace shardwright::passes
