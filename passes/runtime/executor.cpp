#include "passes/runtime/executor.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include "plugin/comm/collectives.h"
#include "plugin/comm/memory.h"
#include "plugin/comm/recording.h"
#include "plugin/comm/traffic.h"
#include "plugin/layout/error.h"
#include "plugin/layout/notation.h"
#include "plugin/tensor/ghost.h"

namespace shardwright::passes {
namespace {

void appendDefined(std::vector<int>& to, const std::vector<int>& values) {
  std::ranges::copy_if(values, std::back_inserter(to), [](int value) { return value != kNone; });
}

bool isTraced(const Tensor& tensor) { return tensor.key_set().has(c10::DispatchKey::Python); }

bool isSpare(const Tensor& tensor) {
  return tensor.use_count() == 1 && !tensor.is_meta() && !isTraced(tensor) &&
         tensor.storage().use_count() == 1 && tensor.is_contiguous();
}

// The graph knows a custom operator's results only from its fake kernel.
Tensor asPromised(const Tensor& result, const Type& type, const Node& node) {
  if (!result.defined() || result.scalar_type() != type.dtype ||
      result.sizes() != at::IntArrayRef(type.sizes))
    refuse(node.op.operator_name(), " did not return the ", c10::getDtypeNames(type.dtype).first,
           shapeText(type.sizes),
           " that its fake kernel describes. Correct that; torch.library.opcheck tries it.");
  return hasStrides(result, type.strides) ? result
                                          : result.new_empty_strided(type.sizes, type.strides).copy_(result);
}

// A gather's result follows its piece's order in memory, which an empty or thin piece leaves open.
Tensor inRecordedOrder(const Tensor& result, const Type& type, const Node& node) {
  if (hasStrides(result, type.strides) || (node.starts && isTraced(result))) return result;
  Tensor ordered = result.new_empty_strided(type.sizes, type.strides);
  Deferral::then([ordered, result] { ordered.copy_(result); });
  return ordered;
}

}  // namespace

std::optional<Executor::Alias> Executor::Alias::of(const Node& node, const Graph& graph) {
  // These read and change nothing but sizes, strides and the offset.
  constexpr auto kNames = std::to_array<std::string_view>(
      {"aten::view", "aten::_unsafe_view", "aten::t", "aten::transpose.int", "aten::permute",
       "aten::unsqueeze", "aten::squeeze.dim", "aten::expand", "aten::slice.Tensor", "aten::select.int"});
  if (!node.isView() || node.operand(0) == kNone || node.result() == kNone ||
      std::ranges::none_of(kNames, [&](std::string_view name) { return node.is(name); }))
    return std::nullopt;
  const Type& type = graph.types[node.operand(0)];
  const c10::impl::ForceDispatchKeyGuard kernelOnly({}, c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  Stack stack;
  pushArguments(node, stack, [&](int) { return ghostOf(type.sizes, type.strides, 0, type.dtype); });
  node.op.callBoxed(stack);
  const Tensor& view = stack[0].toTensor();
  return Alias{node.operand(0),
               node.result(),
               view.storage_offset(),
               at::DimVector(type.sizes),
               at::DimVector(type.strides),
               at::DimVector(view.sizes()),
               at::DimVector(view.strides())};
}

Tensor Executor::Alias::apply(const Tensor& source) const {
  if (at::isTensorSubclassLike(source) || source.sizes() != at::IntArrayRef(operandSizes) ||
      source.strides() != at::IntArrayRef(operandStrides))
    return {};
  auto impl = c10::make_intrusive<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(source.storage()),
                                                   source.key_set(), source.dtype());
  impl->set_sizes_and_strides(at::IntArrayRef(sizes), strides, source.storage_offset() + offset);
  return Tensor(std::move(impl));
}

Executor::Executor(Graph graph) : graph_(std::move(graph)) {
  std::vector<bool> fromForward(graph_.types.size());
  for (const int value : graph_.inputs) fromForward[value] = true;
  const auto save = [&](int value) {
    if (value == kNone || !fromForward[value]) return;
    saved_.push_back(value);
    fromForward[value] = false;
  };
  for (const Node& node : graph_.nodes) {
    instructions_.push_back({.waits = node.is("shardwright::wait"),
                             .opaque = node.isOpaque() && !node.isView(),
                             .collective = node.isCollective(),
                             .alias = Alias::of(node, graph_)});
    if (node.backward) {
      node.forEachUse(save);
      continue;
    }
    ++forward_.end;
    for (const int value : node.results)
      if (value != kNone) fromForward[value] = true;
  }
  std::ranges::for_each(graph_.gradients, save);

  forward_.takes = graph_.inputs;
  forward_.gives = graph_.outputs;
  appendDefined(forward_.gives, saved_);
  backward_ = {saved_, {}, forward_.end, graph_.nodes.size()};
  appendDefined(backward_.takes, graph_.cotangents);
  appendDefined(backward_.gives, graph_.gradients);
  findLastUses(forward_);
  findLastUses(backward_);
  for (size_t n = 0; n < graph_.nodes.size(); ++n) {
    const Node& node = graph_.nodes[n];
    instructions_[n].endsInSum = node.is("shardwright::all_reduce") && node.result() != kNone &&
                                 std::ranges::count(instructions_[n].dying, node.operand(0)) > 0;
  }
}

void Executor::findLastUses(const Part& part) {
  std::vector<bool> needed(graph_.types.size());
  for (const int value : part.gives) needed[value] = true;
  for (size_t n = part.end; n-- > part.begin;) {
    const auto last = [&](int value) {
      if (value == kNone || needed[value]) return;
      needed[value] = true;
      instructions_[n].dying.push_back(value);
    };
    std::ranges::for_each(graph_.nodes[n].results, last);
    graph_.nodes[n].forEachUse(last);
  }
}

Executor::Progress Executor::begin(const Part& part, Tensors inputs) const {
  if (inputs.size() != part.takes.size())
    refuse("the graph takes ", part.takes.size(), " tensors, but got ", inputs.size(),
           ". Pass one for each.");
  Tensors values(graph_.types.size());
  for (size_t k = 0; k < inputs.size(); ++k) values[part.takes[k]] = std::move(inputs[k]);
  for (const auto& [value, tensor] : graph_.constants) values[value] = tensor;
  return {.values = std::move(values), .next = part.begin};
}

void Executor::call(size_t n, Progress& progress, Stack& stack) const {
  const Node& node = graph_.nodes[n];
  const Instruction& own = instructions_[n];
  Tensors& values = progress.values;
  std::optional<Deferral> deferral;
  if (node.starts) deferral.emplace(progress.started[node.result()]);
  if (own.waits) {
    node.forEachUse([&](int value) { Deferral::run(progress.started[value]); });
    if (!isTraced(values[node.args[0].values[0]])) return;
  }
  if (own.endsInSum && isSpare(values[node.operand(0)])) {
    values[node.result()] = sumAcross(values[node.operand(0)], node.axis(),
                                      node.constant(3).toOptional<at::ScalarType>(), Memory::Spare);
    return;
  }
  pushArguments(node, stack, [&](int value) -> const Tensor& { return values[value]; });
  node.op.callBoxed(stack);
  size_t k = 0;
  for (const IValue& result : stack)
    forEachResult(result, [&](const Tensor& tensor) {
      if (const int value = k < node.results.size() ? node.results[k] : kNone; value != kNone)
        values[value] = own.opaque       ? asPromised(tensor, graph_.types[value], node)
                        : own.collective ? inRecordedOrder(tensor, graph_.types[value], node)
                                         : tensor;
      ++k;
    });
  stack.clear();
}

void Executor::advance(Progress& progress, size_t end) const {
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  const c10::impl::ExcludeDispatchKeyGuard noAutocast(c10::autocast_dispatch_keyset);
  const traffic::Cause cause("shardwright::compile");
  const bool callsAll = isRecording();
  Tensors& values = progress.values;
  Stack stack;
  for (size_t n = std::exchange(progress.next, end); n < end; ++n) {
    const auto& alias = instructions_[n].alias;
    if (Tensor view = alias && !callsAll ? alias->apply(values[alias->operand]) : Tensor(); view.defined()) {
      values[alias->result] = std::move(view);
    } else {
      call(n, progress, stack);
    }
    for (const int value : instructions_[n].dying) values[value].reset();
  }
}

Tensors Executor::end(const Part& part, Progress progress) const {
  advance(progress, part.end);
  Tensors results;
  results.reserve(part.gives.size());
  for (const int value : part.gives) results.push_back(progress.values[value]);
  return results;
}

}  // namespace shardwright::passes
