// Linear layers that read one input, such as q, k and v, as one product.
#include "passes/transforms/siblings.h"

#include <ATen/ops/cat.h>

#include <ATen/core/LegacyTypeDispatch.h>

#include <map>

#include "passes/transforms/passes.h"
#include "plugin/operators.h"
#include "plugin/tensor/tensor.h"

namespace shardwright::passes {
namespace {

// Every member's result exists from the first one's place on, which costs memory.
constexpr size_t kMostSiblings = 4;

bool liesInOneRun(at::TensorList tensors) {
  int64_t next = tensors[0].storage_offset();
  for (const Tensor& tensor : tensors) {
    if (tensor.dim() == 0 || !tensor.is_contiguous() || !tensor.is_alias_of(tensors[0]) ||
        tensor.storage_offset() != next || tensor.dtype() != tensors[0].dtype() ||
        tensor.sizes().slice(1) != tensors[0].sizes().slice(1))
      return false;
    next += tensor.numel();
  }
  return true;
}

// cat, for a result that is only read.
Tensor stacked(at::TensorList tensors) {
  if (tensors.empty() || !liesInOneRun(tensors)) return at::cat(tensors);
  at::DimVector sizes(tensors[0].sizes());
  for (const Tensor& tensor : tensors.slice(1)) sizes[0] += tensor.size(0);
  return tensors[0].as_strided(sizes, denseStrides(sizes, {}));
}

void mergeSiblings(Rewrite& graph, const std::vector<Sibling>& siblings) {
  if (siblings.size() < 2) return;
  const int at = siblings[0].node;
  const int all = emitLinear(graph, at,
                             {siblings[0].linear.input, emitStacked(graph, at, siblings, &Linear::weight),
                              emitStacked(graph, at, siblings, &Linear::bias)});
  Shape widths;
  Values results;
  for (const Sibling& sibling : siblings) {
    results.push_back(graph[sibling.node].result());
    widths.push_back(graph.type(results.back()).sizes[1]);
    graph.erase(sibling.node);
  }
  // Copies, since later views count on the strides that the results had.
  graph.emit(at, "aten::split_with_sizes_copy",
             {Argument::of(all), Argument::fixed(widths), Argument::fixed(1)}, results);
  mergeGradients(graph, siblings);
}

}  // namespace

int emitStacked(Rewrite& graph, int n, const std::vector<Sibling>& siblings, int Linear::* operand) {
  const int first = siblings[0].linear.*operand;
  if (first == kNone) return kNone;
  Argument list{Argument::Kind::List};
  Shape sizes = graph.type(first).sizes;
  sizes[0] = 0;
  for (const Sibling& sibling : siblings) {
    list.values.push_back(sibling.linear.*operand);
    sizes[0] += graph.type(list.values.back()).sizes[0];
  }
  return graph.emit(n, "shardwright::stacked", {std::move(list)},
                    {graph.add(Type::dense(graph.type(first).dtype, sizes))});
}

void mergeProducts(Graph& whole) {
  Rewrite graph(whole);
  std::vector<bool> stays(whole.types.size());
  for (const int value : whole.inputs)
    stays[value] = graph.lastWrite(value) == kNone && graph.type(value).isContiguous();
  const auto isStackable = [&](int value) { return value < std::ssize(stays) && stays[value]; };

  std::map<std::pair<int, bool>, std::vector<Sibling>> open;
  for (int n = 0; n < graph.end(false); ++n) {
    if (!isLinear(graph, n)) continue;
    const Linear linear = linearOf(graph, n, n);
    if (!isStackable(linear.weight) || (linear.bias != kNone && !isStackable(linear.bias)) ||
        graph.lastWrite(linear.input) > n)
      continue;
    std::vector<Sibling>& siblings = open[{linear.input, linear.bias != kNone}];
    siblings.push_back({n, linear});
    if (siblings.size() == kMostSiblings) mergeSiblings(graph, std::exchange(siblings, {}));
  }
  for (const auto& entry : open) mergeSiblings(graph, entry.second);
  graph.commit();
}

void placeSiblings(const Graph& graph, const std::vector<Tensor>& inputs) {
  const c10::InferenceMode ordinary(false);
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  std::unordered_map<int, Value*> parameters;
  for (size_t k = 0; k < inputs.size(); ++k)
    if (isSharded(inputs[k]) && valueOf(inputs[k]).isRoot() &&
        valueOf(inputs[k]).record().weight == Weight::Parameter)
      parameters[graph.inputs.at(k)] = &valueOf(inputs[k]);
  for (const Node& node : graph.nodes) {
    if (!node.is("shardwright::stacked")) continue;
    const Values& members = node.args[0].values;
    std::vector<Tensor> pieces;
    for (const int member : members)
      if (parameters.contains(member)) pieces.push_back(parameters[member]->piece().data);
    if (pieces.size() != members.size() || liesInOneRun(pieces)) continue;
    const Tensor run = at::cat(pieces);
    int64_t done = 0;
    for (size_t k = 0; k < members.size(); ++k) {
      Value& value = *parameters[members[k]];
      value.swapIn({run.narrow(0, done, pieces[k].size(0)), value.lastLayout()});
      done += pieces[k].size(0);
    }
  }
}

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.def(conservative("stacked(Tensor[] tensors) -> Tensor"), stacked);
}

}  // namespace shardwright::passes
