#include "passes/runtime/executor.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "plugin/comm/collectives.h"
#include "plugin/comm/memory.h"
#include "plugin/comm/traffic.h"
#include "plugin/layout/error.h"
#include "plugin/layout/notation.h"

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

Executor::Executor(Graph graph) : graph_(std::move(graph)), dying_(graph_.nodes.size()) {
  std::vector<bool> fromForward(graph_.types.size());
  for (const int value : graph_.inputs) fromForward[value] = true;
  const auto save = [&](int value) {
    if (value == kNone || !fromForward[value]) return;
    saved_.push_back(value);
    fromForward[value] = false;
  };
  for (const Node& node : graph_.nodes) {
    waits_.push_back(node.is("shardwright::wait"));
    collective_.push_back(node.isCollective());
    opaque_.push_back(node.isOpaque() && !node.isView());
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
    endsInSum_.push_back(node.is("shardwright::all_reduce") && node.result() != kNone &&
                         std::ranges::count(dying_[n], node.operand(0)) > 0);
  }
}

void Executor::findLastUses(const Part& part) {
  std::vector<bool> needed(graph_.types.size());
  for (const int value : part.gives) needed[value] = true;
  for (size_t n = part.end; n-- > part.begin;) {
    const auto last = [&](int value) {
      if (value == kNone || needed[value]) return;
      needed[value] = true;
      dying_[n].push_back(value);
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

void Executor::advance(Progress& progress, size_t end) const {
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  const c10::impl::ExcludeDispatchKeyGuard noAutocast(c10::autocast_dispatch_keyset);
  const traffic::Cause cause("shardwright::compile");
  Tensors& values = progress.values;
  auto& started = progress.started;
  Stack stack;
  for (size_t n = std::exchange(progress.next, end); n < end; ++n) {
    const Node& node = graph_.nodes[n];
    stack.clear();
    std::optional<Deferral> deferral;
    if (node.starts) deferral.emplace(started[node.result()]);
    if (waits_[n]) node.forEachUse([&](int value) { Deferral::run(started[value]); });
    if (endsInSum_[n] && isSpare(values[node.operand(0)])) {
      values[node.result()] = sumAcross(values[node.operand(0)], node.axis(),
                                        node.constant(3).toOptional<at::ScalarType>(), Memory::Spare);
    } else if (!waits_[n] || isTraced(values[node.args[0].values[0]])) {
      pushArguments(node, stack, [&](int value) -> const Tensor& { return values[value]; });
      node.op.callBoxed(stack);
      size_t k = 0;
      for (const IValue& result : stack)
        forEachResult(result, [&](const Tensor& tensor) {
          if (const int value = k < node.results.size() ? node.results[k] : kNone; value != kNone)
            values[value] = opaque_[n]       ? asPromised(tensor, graph_.types[value], node)
                            : collective_[n] ? inRecordedOrder(tensor, graph_.types[value], node)
                                             : tensor;
          ++k;
        });
    }
    for (const int value : dying_[n]) values[value].reset();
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
