#include "planner/model_search/operators.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "plugin/comm/traffic.h"
#include "plugin/dispatch/invocation.h"
#include "plugin/tensor/ghost.h"

namespace shardwright::model_search {
namespace {

// Whatever modes the caller of the search is in, operators run as they do below autograd in a plain step.
struct PlainStep {
  explicit PlainStep(bool backward) : tracks(!backward) {}
  c10::InferenceMode ordinary{false};
  at::AutoGradMode tracks;
  c10::impl::ExcludeDispatchKeyGuard noAutocast{c10::autocast_dispatch_keyset};
  at::AutoDispatchBelowADInplaceOrView belowAutograd;
};

Tensor shardedWithoutData(const Tensor& ghost, const OperandState& state) {
  const Layout& layout = *state.layout;
  Shape stored = layout.localShape();
  for (int d = 0; d < layout.dims(); ++d)
    if (ghost.strides()[d] == 0) stored[d] = 1;
  at::DimVector strides = denseStrides(stored, ghost.strides());
  for (int d = 0; d < layout.dims(); ++d)
    if (ghost.strides()[d] == 0) strides[d] = 0;
  const Piece piece{withoutData(layout.localShape(), strides, ghost.scalar_type()), state.layout};
  Tensor tensor = wrap(c10::make_intrusive<Value>(piece, ghost.strides(), ghost.storage_offset()));
  Record& record = valueOf(tensor).record();
  record.weight = state.parameter ? Weight::Parameter : Weight::Activation;
  record.pinned = !state.movable;
  record.gathered = state.gathered;
  record.widenedFrom = state.widenedFrom;
  if (ghost.requires_grad()) tensor.set_requires_grad(true);
  return tensor;
}

// The trace lists the results in a row, with the tensors of a list one by one.
Stack knownResults(const Signature& signature) {
  const auto& returns = signature.call.op.schema().returns();
  auto next = signature.results.begin();
  const auto take = [&] {
    const std::optional<TensorFacts>& facts = *next++;
    return facts ? withoutData(facts->shape, facts->strides, facts->dtype) : Tensor();
  };
  Stack results;
  for (size_t k = 0; k < returns.size(); ++k) {
    if (returns[k].type()->kind() != c10::TypeKind::ListType) {
      results.emplace_back(take());
      continue;
    }
    c10::List<Tensor> list;
    while (signature.results.end() - next >= static_cast<int64_t>(returns.size() - k)) list.push_back(take());
    results.emplace_back(std::move(list));
  }
  return results;
}

Price priceOf(const std::vector<traffic::Event>& events, const Mesh& mesh, const Machine& machine) {
  Price price;
  for (const traffic::Event& event : events)
    price += machine.logged(event.kind, mesh.axisNamed(event.axis), static_cast<double>(event.bytes));
  return price;
}

void noteResults(const Stack& stack, const Signature& signature, const Mesh& mesh, Outcome& outcome) {
  for (const IValue& value : stack) {
    const size_t before = outcome.results.size();
    forEachTensor(value, [&](const Tensor& result, int) {
      outcome.results.push_back(pieceOn(result, mesh).layout);
      if (!isSharded(result)) return;
      Value& own = valueOf(result);
      outcome.copies |= outcome.isView && own.isDetached();
      outcome.isCast = own.record().origin != nullptr;
      outcome.widenedFrom = own.record().widenedFrom;
    });
    if (outcome.results.size() == before && !value.isList()) outcome.results.emplace_back();
  }
  outcome.results.resize(signature.results.size());
  for (size_t k = 0; k < outcome.results.size(); ++k) {
    const std::optional<TensorFacts>& facts = signature.results[k];
    LayoutPtr& layout = outcome.results[k];
    // A kernel may leave out or resize a scratch result that only the operator's own backward reads.
    if (!facts || !layout || layout->shape() != facts->shape)
      layout = facts ? Layout::whole(mesh, facts->shape) : nullptr;
  }
}

void runDry(const Signature& signature, Stack& stack, bool gathersAll) {
  const Traits& traits = traitsOf(signature.call.op);
  const Stack known = knownResults(signature);
  Invocation invocation(traits, stack);
  invocation.known = &known;
  if (gathersAll) return runWhole(invocation);
  if (traits.entry != nullptr && traits.entry->aboveAutograd)
    if (std::optional<Stack> results = traits.entry->aboveAutograd(invocation.call()))
      return invocation.finish(std::move(*results));
  run(invocation);
}

bool isView(const Signature& signature) {
  const Traits& traits = traitsOf(signature.call.op);
  return traits.isView || (traits.entry != nullptr && traits.entry->view);
}

Outcome attemptDry(const Signature& signature, const std::vector<OperandState>& operands,
                   const std::array<LayoutPtr, 2>& hints, const Mesh& mesh, const Machine& machine,
                   bool gathersAll) {
  const PlainStep modes(signature.backward);
  const traffic::Diversion log;
  DryRun dry(signature.backward);
  dry.hints = hints;
  dry.hookLog = &signature.hookLog;
  Stack stack = signature.call.args;
  for (IValue& value : stack)
    mapTensors(value, [&](const Tensor& ghost) {
      const OperandState& state = operands[dry.operands.size()];
      Tensor tensor = state.layout ? shardedWithoutData(ghost, state) : ghost;
      dry.operands.push_back(state.layout ? share(valueOf(tensor)) : ValuePtr());
      return tensor;
    });
  if (std::ranges::any_of(operands, [](const OperandState& state) { return state.layout != nullptr; })) {
    runDry(signature, stack, gathersAll);
  } else {
    stack.clear();  // a factory, whose results are whole
  }

  Outcome outcome{dry.reads, dry.remembered};
  outcome.isView = !gathersAll && isView(signature);
  noteResults(stack, signature, mesh, outcome);
  std::vector<LayoutPtr> used;
  used.reserve(operands.size());
  for (size_t k = 0; k < operands.size(); ++k) {
    used.push_back(operands[k].layout);
    AxisSet& settled = outcome.settled.emplace_back();
    for (int a = 0; a < mesh.rank() && used[k]; ++a)
      if ((*used[k])[a].isPending() && (*dry.operands[k]->lastLayout())[a].isWhole()) settled |= 1 << a;
  }
  for (const DryRun::Read& read : dry.reads) used[read.operand] = read.layout;
  outcome.price = priceOf(log.events, mesh, machine);
  if (outcome.isView) {
    outcome.price.seconds += machine.viewSeconds();
    return outcome;
  }
  outcome.price += machine.compute(signature, used, outcome.results);
  const auto isHalo = [](const traffic::Event& event) { return event.kind == "halo"; };
  if (!log.events.empty() && !signature.work.attends) {
    if (const bool halos = std::ranges::any_of(log.events, isHalo); halos || dry.hooked)
      outcome.price += machine.aroundExchange(signature, used, halos);
  }
  return outcome;
}

}  // namespace

const Mesh& planningMesh(const Mesh& like, const Coordinates& here, const Backend& backend) {
  std::vector<Axis> axes;
  axes.reserve(like.axes.size());
  for (int a = 0; a < like.rank(); ++a)
    axes.push_back({like.axes[a].name, like.axes[a].size, here[a], "", "meta", backend});
  return Mesh::define(std::move(axes), {}, " (planned)");
}

Outcome dispatchDry(const Signature& signature, const std::vector<OperandState>& operands,
                    const std::array<LayoutPtr, 2>& hints, const Mesh& mesh, const Machine& machine) {
  try {
    return attemptDry(signature, operands, hints, mesh, machine, false);
  } catch (const std::exception& error) {
    // Code that needs values, as indexing by a mask does, cannot run dry.
    if (!std::exchange(signature.guessed, true)) {
      const std::string_view why = error.what();
      TORCH_WARN("[shardwright] the planner cannot follow ", signature.name,
                 " on split tensors without data, and prices it as a gather of its operands. The cause: ",
                 why.substr(0, std::min<size_t>(why.find('\n'), 200)));
    }
    return attemptDry(signature, operands, {}, mesh, machine, true);
  }
}

planner::Json effortsOfCalls(const Trace& step) {
  const Mesh& alone = Mesh::define({{"alone", 1, 0, "", "meta", Backend()}}, {}, " (planned)");
  const auto whole = [&](int tensor) {
    return tensor < 0 ? LayoutPtr() : Layout::whole(alone, step.tensors[tensor].shape);
  };
  planner::Json calls = planner::Json::list();
  for (const Event& event : step.events) {
    if (event.kind != Event::Kind::Operator) continue;
    const Signature& signature = step.signatures[event.subject];
    const planner::Effort effort = isView(signature)
                                       ? planner::Effort()
                                       : effortOf(signature, planner::mapped(event.operands, whole),
                                                  planner::mapped(event.results, whole), true);
    calls.push(
        planner::Json::object({{"name", isView(signature) ? std::string(planner::kAnyView) : signature.name},
                               {"bytes", effort.bytes},
                               {"flops", effort.flops},
                               {"element_bytes", effort.elementBytes},
                               {"attends", effort.attends}}));
  }
  return calls;
}

Price transferDry(const LayoutPtr& from, const LayoutPtr& to, at::ScalarType dtype, SumType travels,
                  const Machine& machine) {
  const PlainStep modes(true);
  const traffic::Diversion log;
  transfer({pieceWithoutData(*from, {}, dtype), from}, to, travels, Memory::Spare);
  return priceOf(log.events, from->mesh(), machine);
}

}  // namespace shardwright::model_search
