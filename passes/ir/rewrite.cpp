#include "passes/ir/rewrite.h"

namespace shardwright::passes {

Rewrite::Rewrite(Graph& graph) : graph_(graph), facts_(graph.types.size()), erased_(graph.nodes.size()) {
  for (int value = 0; value < std::ssize(facts_); ++value) facts_[value].storage = value;
  for (int n = 0; n < size(); ++n) {
    const Node& node = graph.nodes[n];
    forwardEnd_ += node.backward ? 0 : 1;
    for (size_t k = 0; k < node.args.size(); ++k) {
      for (const int value : node.args[k].values) {
        if (value == kNone) continue;
        facts_[value].users.push_back(n);
        if (node.writes(k)) facts_[storage(value)].lastWrite = n;
      }
    }
    const bool view = node.isView() && node.operand(0) != kNone;
    if (view && node.is("shardwright::restride")) facts_[storage(node.operand(0))].restrided = true;
    for (const int value : node.results) {
      if (value == kNone) continue;
      facts_[value].producer = n;
      if (view) facts_[value].storage = storage(node.operand(0));
    }
  }
  for (const std::vector<int>* results : {&graph.outputs, &graph.gradients})
    for (const int value : *results)
      if (value != kNone) facts_[value].returned = facts_[storage(value)].escapes = true;
}

int Rewrite::beforeReshapes(int value) const {
  while (producer(value) != kNone && (*this)[producer(value)].isReshape())
    value = (*this)[producer(value)].operand(0);
  return value;
}

bool Rewrite::isOnlyPath(int value) const {
  for (const int base = beforeReshapes(value); value != base; value = (*this)[producer(value)].operand(0))
    if (!isUsedOnce(value)) return false;
  return isUsedOnce(value);
}

int Rewrite::soleUser(int n, std::string_view name) const {
  const int value = n == kNone || isErased(n) ? kNone : (*this)[n].result();
  if (value == kNone || !isUsedOnce(value)) return kNone;
  const int user = users(value)[0];
  return (*this)[user].is(name) && (*this)[user].backward == (*this)[n].backward && !isErased(user) ? user
                                                                                                    : kNone;
}

int Rewrite::otherOperand(int user, int n) const {
  return (*this)[user].operand((*this)[user].operand(0) == (*this)[n].result() ? 1 : 0);
}

void Rewrite::insert(int n, Node node) {
  places_.emplace_back(n, inserted_.size());
  inserted_.push_back(std::move(node));
}

int Rewrite::emit(int n, std::string_view name, Arguments args, Values results) {
  Node node = makeNode(name, std::move(args), std::move(results));
  node.backward = n >= forwardEnd_;
  insert(n, std::move(node));
  return inserted_.back().result();
}

int Rewrite::emitView(int n, int value, const Shape& sizes, int result) {
  if (result == kNone && type(value).sizes == sizes) return value;
  if (result == kNone) result = add(Type::dense(type(value).dtype, sizes));
  return emit(n, "aten::view", {Argument::of(value), Argument::fixed(sizes)}, {result});
}

int Rewrite::emitCast(int n, int value, at::ScalarType dtype, int result) {
  if (result == kNone && type(value).dtype == dtype) return value;
  if (result == kNone) result = add(Type::dense(dtype, type(value).sizes));
  return emit(n, "aten::_to_copy", {Argument::of(value), Argument::fixed(dtype)}, {result});
}

int Rewrite::emitTranspose(int n, int value) {
  if (value < std::ssize(facts_) && producer(value) != kNone && (*this)[producer(value)].is("aten::t"))
    return (*this)[producer(value)].operand(0);
  Type turned = type(value);
  std::ranges::reverse(turned.sizes);
  std::ranges::reverse(turned.strides);
  return emit(n, "aten::t", {Argument::of(value)}, {add({turned.dtype, turned.sizes, turned.strides})});
}

void Rewrite::commit() {
  if (inserted_.empty() && std::ranges::count(erased_, true) == 0) return;
  const auto rename = [&](auto& values) {
    for (int& value : values)
      while (value != kNone && isReplaced(value)) value = facts_[value].replacement;
  };
  rename(graph_.outputs);
  rename(graph_.gradients);

  // In place: first the erased nodes close up, and then the new ones are dealt in from the back.
  std::vector<Node>& nodes = graph_.nodes;
  std::ranges::sort(places_);
  auto place = places_.begin();
  int kept = 0;
  for (int n = 0; n <= std::ssize(erased_); ++n) {
    for (; place != places_.end() && place->first == n; ++place) place->first = kept;
    if (n == std::ssize(erased_) || erased_[n]) continue;
    if (kept != n) nodes[kept] = std::move(nodes[n]);
    ++kept;
  }
  const Node filler{inserted_.empty() ? nodes[0].op : inserted_[0].op};
  nodes.resize(kept + inserted_.size(), filler);
  auto unmoved = nodes.begin() + kept, filled = nodes.end();
  for (size_t k = places_.size(); k-- > 0;) {
    const auto from = nodes.begin() + places_[k].first;
    filled = std::move_backward(from, std::exchange(unmoved, from), filled);
    *--filled = std::move(inserted_[places_[k].second]);
  }
  for (Node& node : nodes)
    for (Argument& arg : node.args) rename(arg.values);
  removeDead(graph_);
}

bool isNumber(const IValue& argument, double number) {
  return (argument.isInt() || argument.isDouble()) && argument.toScalar().toDouble() == number;
}

void removeDead(Graph& graph, bool collectivesToo) {
  const size_t count = graph.types.size();
  std::vector<int> storage(count);
  for (size_t value = 0; value < count; ++value) storage[value] = static_cast<int>(value);
  for (const Node& node : graph.nodes)
    if (node.isView() && node.operand(0) != kNone)
      for (const int value : node.results)
        if (value != kNone) storage[value] = storage[node.operand(0)];

  std::vector<bool> needed(count), read(count), live(graph.nodes.size());
  const auto need = [&](int value) {
    if (value != kNone) needed[value] = read[storage[value]] = true;
  };
  for (const auto* values : {&graph.inputs, &graph.outputs, &graph.gradients})
    std::ranges::for_each(*values, need);
  for (size_t n = graph.nodes.size(); n-- > 0;) {
    const Node& node = graph.nodes[n];
    bool keeps =
        std::ranges::any_of(node.results, [&](int value) { return value != kNone && needed[value]; });
    for (size_t k = 0; k < node.args.size() && !keeps; ++k)
      for (const int value : node.args[k].values)
        keeps |= value != kNone && read[storage[value]] && node.writes(k);
    // Operators that return nothing are checks, or waits.
    keeps = keeps || node.op.schema().returns().empty() || node.isOpaque() || node.isRandom() ||
            (node.isCollective() && (node.starts || !collectivesToo));
    if (keeps) node.forEachUse(need);
    live[n] = keeps;
  }
  std::erase_if(graph.nodes, [&](const Node& node) { return !live[&node - graph.nodes.data()]; });
  std::erase_if(graph.constants, [&](const auto& constant) { return !needed[constant.first]; });
}

}  // namespace shardwright::passes
