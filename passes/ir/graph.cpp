#include "passes/ir/graph.h"

#include "plugin/comm/memory.h"
#include "plugin/layout/error.h"

namespace shardwright::passes {
namespace {

bool isAnyOf(const Node& node, std::initializer_list<std::string_view> names) {
  return std::ranges::any_of(names, [&](std::string_view name) { return node.is(name); });
}

c10::OperatorName splitName(std::string_view name) {
  const size_t dot = std::min(name.find('.'), name.size());
  return {std::string(name.substr(0, dot)), std::string(name.substr(std::min(dot + 1, name.size())))};
}

}  // namespace

Type Type::of(const Tensor& tensor) {
  return {tensor.scalar_type(), tensor.sizes().vec(), tensor.strides().vec()};
}

Type Type::dense(at::ScalarType dtype, Shape sizes) {
  const at::DimVector strides = denseStrides(sizes, {});
  return {dtype, std::move(sizes), Shape(strides.begin(), strides.end())};
}

bool Type::isContiguous() const { return matches(dense(dtype, sizes)); }

bool Type::matches(const Type& other) const {
  if (dtype != other.dtype || sizes != other.sizes) return false;
  for (size_t d = 0; d < sizes.size(); ++d)
    if (sizes[d] > 1 && strides[d] != other.strides[d]) return product(sizes) == 0;
  return true;
}

bool Node::is(std::string_view name) const {
  const c10::OperatorName& own = op.operator_name();
  if (own.overload_name.empty()) return name == own.name;
  return name.size() == own.name.size() + 1 + own.overload_name.size() && name.starts_with(own.name) &&
         name.ends_with(own.overload_name) && name[own.name.size()] == '.';
}

bool Node::isView() const {
  const auto& arguments = op.schema().arguments();
  if (!arguments.empty() && arguments[0].alias_info() != nullptr)
    return !arguments[0].alias_info()->isWrite();
  return is("aten::_unsafe_view") || op.operator_name().name.starts_with("aten::unsafe_split");
}

bool Node::isReshape() const {
  return isAnyOf(*this, {"aten::view", "aten::_unsafe_view", "aten::_reshape_alias", "aten::unsqueeze",
                         "aten::squeeze.dim", "aten::squeeze.dims", "aten::alias", "aten::detach"});
}

bool Node::isCast() const {
  return is("aten::_to_copy") && constant(3).isNone();  // no device is named
}

bool Node::isCollective() const {
  return op.operator_name().name[0] == 's' &&
         isAnyOf(*this, {"shardwright::all_reduce", "shardwright::all_reduce_many", "shardwright::all_gather",
                         "shardwright::all_gather_many", "shardwright::reduce_scatter",
                         "shardwright::reduce_scatter_many", "shardwright::exchange"});
}

bool Node::isRandom() const {
  if (!op.hasTag(at::Tag::nondeterministic_seeded) || op.operator_name().name.ends_with("_backward"))
    return false;
  const std::optional<int> rate = op.schema().argumentIndexWithName("dropout_p");
  return !rate || !constant(*rate).isDouble() || constant(*rate).toDouble() > 0;
}

bool Node::isOpaque() const {
  const std::string& name = op.operator_name().name;
  return !name.starts_with("aten::") && !name.starts_with("shardwright::");
}

bool Node::writes(size_t arg) const {
  const c10::Argument& formal = op.schema().arguments()[arg];
  if (formal.alias_info() != nullptr) return formal.alias_info()->isWrite();
  // The schemas of the batch norms do not tell that training updates the statistics.
  if (!formal.name().starts_with("running_") || op.operator_name().name.find("backward") != std::string::npos)
    return false;
  const std::optional<int> training = op.schema().argumentIndexWithName("training");
  return training ? constant(*training).toBool() : op.operator_name().name.find("_no_") == std::string::npos;
}

int Graph::add(Type type) {
  types.push_back(std::move(type));
  return static_cast<int>(types.size()) - 1;
}

Shape Graph::collectivesBefore() const {
  Shape counts{0};
  for (const Node& node : nodes) counts.push_back(counts.back() + (node.isCollective() ? 1 : 0));
  return counts;
}

void Graph::verify() const {
  enum State : uint8_t { Unknown, Started, Ready, OnlyInBackward };
  std::vector<State> states(types.size(), Unknown);
  const auto define = [&](int value, State state) {
    if (value == kNone) return;
    if (states.at(value) != Unknown) refuse("the graph defines a value twice. Give each a name of its own.");
    states[value] = state;
  };
  const auto use = [&](int value, bool backward) {
    if (value == kNone || states.at(value) == Ready || (backward && states[value] == OnlyInBackward)) return;
    refuse("the graph uses a value before it is ", states[value] == Started ? "waited for" : "defined",
           ". Move the use further down.");
  };
  for (const int value : inputs) define(value, Ready);
  for (const auto& constant : constants) define(constant.first, Ready);
  for (const int value : cotangents) define(value, OnlyInBackward);
  bool backward = false;
  for (const Node& node : nodes) {
    if (backward && !node.backward) refuse("the graph has a forward node in its backward part. Move it up.");
    backward = node.backward;
    const State ready = backward ? OnlyInBackward : Ready;
    if (node.is("shardwright::wait")) {
      node.forEachUse([&](int value) {
        if (states.at(value) != Started) refuse("the graph waits for what was not started. Drop the wait.");
        states[value] = ready;
      });
    }
    node.forEachUse([&](int value) { use(value, backward); });
    for (const int value : node.results) define(value, node.starts ? Started : ready);
  }
  for (const int value : outputs) use(value, false);
  for (const int value : gradients) use(value, true);
  if (std::ranges::count(states, Started) > 0) refuse("the graph never waits for a collective. Add a wait.");
}

c10::OperatorHandle findOperator(std::string_view name) {
  const auto op = c10::Dispatcher::singleton().findSchema(splitName(name));
  if (!op) refuse("there is no operator ", name, ". Load the library that defines it first.");
  return *op;
}

Node makeNode(std::string_view name, Arguments args, Values results) {
  const c10::OperatorHandle op = findOperator(name);
  const auto& formals = op.schema().arguments();
  for (size_t k = args.size(); k < formals.size(); ++k) {
    if (!formals[k].default_value()) refuse(name, " lacks its argument '", formals[k].name(), "'. Pass it.");
    args.push_back(Argument::fixed(*formals[k].default_value()));
  }
  return {op, std::move(args), std::move(results)};
}

}  // namespace shardwright::passes
