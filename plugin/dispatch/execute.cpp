// Running an operator by its plan.
#include <ATen/ops/empty_strided.h>
#include "plugin/comm/recording.h"
#include "plugin/dispatch/cache.h"
#include "plugin/dispatch/call_plan.h"
#include "plugin/dispatch/call_subject.h"
#include "plugin/layout/notation.h"
#include "plugin/tensor/dry_run.h"
#include "plugin/tensor/ghost.h"
#include "plugin/training/gathered_parameters.h"

namespace shardwright {
namespace {

// The steps of a hook are no operators of the user's, so autocast must leave them alone.
struct InsideHook {
  c10::impl::ExcludeDispatchKeyGuard noAutocast{c10::autocast_dispatch_keyset};
};

// Replaces each tensor among the results by f(tensor, its number), in the numbering of CallPlan::outputs.
template <class F>
void mapResults(Invocation& invocation, const F& f) {
  size_t number = 0;
  for (size_t k = 0; k < invocation.traits.returned.size(); ++k) {
    IValue& value = invocation.args()[k];
    if (invocation.handBack(k) || value.isNone() || (value.isTensor() && !value.toTensor().defined())) {
      ++number;
    } else {
      mapTensors(value, [&](const Tensor& result) { return f(result, number++); });
    }
  }
}

void runAcross(Invocation& invocation, const CallPlan& plan) {
  const InsideHook inside;
  c10::SmallVector<Tensor, 4> operands;
  for (size_t k = 0; k < invocation.slots.size(); ++k) {
    const Tensor& tensor = invocation.slots[k].tensor;
    const bool stays = plan.facts[k].number || (plan.facts[k].written && k > 0);
    operands.push_back(stays ? tensor : laidOut(tensor, plan.choice.operands[k]));
  }
  invocation.substitute(operands);
  Call call = invocation.call();
  const bool inPlace = invocation.traits.returned[0] == 0;
  // A hook computes a new tensor, but may do so by calling the operator on the first operand's piece.
  if (inPlace) call[0] = call.tensor(0).clone();
  Stack results = plan.rule.across({call, plan.rule, *invocation.mesh, plan.choice.factors});
  if (inPlace) invocation.slots[0].tensor.copy_(results[0].toTensor());
  invocation.finish(std::move(results));
  mapResults(invocation, [&](Tensor result, size_t number) {
    if (!isSharded(result)) result = wrapWhole(result, *invocation.mesh);
    if (number < plan.outputs.size() && plan.outputs[number].layout) {
      const CallPlan::Output& output = plan.outputs[number];
      result = result.to(output.options.dtype());
      if (!hasStrides(result, denseStrides(result.sizes(), output.strides)))
        result = wrap(pieceOf(result), layoutOf(result), output.strides);
    }
    return published(std::move(result));
  });
}

Stack zeroResults(const CallPlan& plan) {
  Stack results = plan.sample;
  const CallPlan::Output* output = plan.outputs.data();
  for (IValue& value : results) {
    mapTensors(value, [&](const Tensor&) {
      while (!output->layout) ++output;
      const CallPlan::Output& own = *output++;
      if (own.options.device().is_meta())
        return withoutData(own.layout->localShape(), own.localStrides, own.options.dtype().toScalarType());
      return at::empty_strided(own.layout->localShape(), own.localStrides, own.options).zero_();
    });
  }
  return results;
}

Tensor paddedWithZeros(const Tensor& piece, const Dims& dims, const Shape& localSizes) {
  Shape shape = piece.sizes().vec();
  for (size_t d = 0; d < dims.size(); ++d)
    if (dims[d].factor >= 0 && !dims[d].loose) shape[d] = localSizes[dims[d].factor] * dims[d].inner;
  return piece.sizes() == at::IntArrayRef(shape) ? piece : piece.new_zeros(shape);
}

void runHook(Invocation& invocation, const CallPlan& plan) {
  const InsideHook inside;
  const CallPlan::Output& first =
      *std::ranges::find_if(plan.outputs, [](const CallPlan::Output& o) { return o.layout != nullptr; });
  invocation.finish(plan.rule.onPieces({invocation.call(), plan.rule, *invocation.mesh, plan.choice.factors,
                                        first.layout->localShape(), first.options.dtype().toScalarType()}));
}

void runLocally(Invocation& invocation, const CallPlan& plan) {
  if (plan.way == CallPlan::Way::Zeros || (plan.way == CallPlan::Way::Operator && DryRun::open() != nullptr))
    return invocation.finish(zeroResults(plan));
  plan.rule.resize(invocation.args(), plan.localSizes);
  if (plan.way == CallPlan::Way::Operator) return invocation.runOperator();
  if (invocation.known == nullptr) return runHook(invocation, plan);

  // What a hook sends depends only on the layouts chosen, and running it without data is slow.
  DryRun::HookLog& log = *DryRun::open()->hookLog;
  if (log.contains(plan.choice.operands)) {
    invocation.finish(zeroResults(plan));
  } else {
    const traffic::Diversion sent;
    runHook(invocation, plan);
    log[plan.choice.operands] = sent.events;
  }
  for (const traffic::Event& event : log[plan.choice.operands])
    traffic::record(event.kind, event.axis, event.bytes);
}

Tensor wrapResult(Tensor piece, const CallPlan::Output& output, const Invocation& invocation) {
  // Some kernels compute a result that was not asked for only at certain sizes.
  if (!output.layout) return {};
  TORCH_CHECK(piece.sizes() == at::IntArrayRef(output.layout->localShape()), "[shardwright] the rule for ",
              invocation.traits.name, " expects a piece of ", shapeText(*output.layout),
              ", but the operator returned shape ", piece.sizes(),
              ". Correct the rule; sw.check_rule tries it on all layouts.");
  if (!hasStrides(piece, output.localStrides)) piece = copyInOrder(piece, output.strides);
  return published(
      wrap(c10::make_intrusive<Value>(Piece{std::move(piece), output.layout}, output.strides, 0)));
}

Tensor scattered(const Tensor& result, const Placements& splits) {
  LayoutPtr layout = layoutOf(result);
  for (int a = 0; a < std::ssize(splits); ++a)
    if (splits[a].isSplit() && (*layout)[a].isPending()) layout = layout->with(a, splits[a]);
  return laidOut(result, layout);
}

void runOnPieces(Invocation& invocation, const CallPlan& plan) {
  const auto& slots = invocation.slots;
  c10::SmallVector<Tensor, 4> pieces;
  for (size_t k = 0; k < slots.size(); ++k) {
    const LayoutPtr& wanted = plan.choice.operands[k];
    const bool unread =
        plan.rule.operands()[k].linearity == Linearity::Unread && plan.facts[k].layout == wanted;
    // A graph's passes remove the zeros, and the addition too.
    if (static_cast<int>(k) == plan.absentTerm && !isRecording()) {
      pieces.push_back(plan.zero);
    } else if (slots[k].value == nullptr) {
      pieces.push_back(wanted == plan.facts[k].layout ? slots[k].tensor : obtain(slots[k].tensor, wanted));
    } else {
      const Piece& piece = slots[k].value->piece();
      pieces.push_back(unread || piece.layout == wanted ? piece.data : obtain(slots[k].tensor, wanted));
    }
  }

  // An operand is written in place if its own piece is the one in use, and otherwise through a copy.
  c10::SmallVector<std::pair<size_t, Tensor>, 2> writes;
  for (size_t k = 0; k < slots.size() && invocation.traits.writes; ++k) {
    if (!plan.facts[k].written) continue;
    const Piece own = pieceOn(slots[k].tensor, *invocation.mesh);
    const bool direct = own.layout == plan.choice.operands[k] &&
                        (slots[k].value == nullptr || writes.empty() || !slots[k].value->isDetached());
    pieces[k] = direct ? own.data : copyInOrder(pieces[k], slots[k].tensor.strides());
    writes.emplace_back(k, direct ? Tensor() : pieces[k]);
  }
  for (size_t k = 0; k < slots.size() && plan.padsEmpty; ++k)
    pieces[k] = paddedWithZeros(pieces[k], plan.rule.operands()[k].dims, plan.localSizes);
  for (size_t k = 0; k < slots.size() && (plan.rule.needsDensePieces || invocation.traits.readsSaved); ++k) {
    const bool isCut = plan.choice.operands[k] != plan.facts[k].layout && !plan.facts[k].written &&
                       slots[k].tensor.is_non_overlapping_and_dense();
    if (plan.rule.needsDensePieces || isCut) pieces[k] = inOrder(pieces[k], slots[k].tensor.strides());
  }
  for (size_t k = 0; k < slots.size(); ++k)
    if (const auto prepare = plan.rule.operands()[k].prepare) pieces[k] = prepare(pieces[k]);

  invocation.substitute(pieces);
  runLocally(invocation, plan);

  for (const auto& [k, copy] : writes) {
    if (copy.defined()) {
      store(slots[k].tensor, {copy, plan.choice.operands[k]});
    } else if (slots[k].value != nullptr) {
      slots[k].value->written();
    }
  }
  mapResults(invocation, [&](const Tensor& piece, size_t number) {
    const CallPlan::Output& output = plan.outputs.at(number);
    const bool padded = plan.padsEmpty && output.layout && product(output.layout->localShape()) == 0;
    Tensor result =
        wrapResult(padded ? piece.new_empty(output.layout->localShape()) : piece, output, invocation);
    // A cast or a copy of a parameter stands for it.
    if (slots.size() == 1 && plan.rule.standsForOperand) {
      Record& record = valueOf(result).record();
      record.weight = slots[0].value->record().weight;
      record.gatherType = slots[0].value->record().gatherType;
      record.gradientSumType = slots[0].value->record().gradientSumType;
      if (isBlank(slots[0].value->record())) markBlank(record);
      noteCast(valueOf(result), *slots[0].value);
    }
    if (plan.widenedFrom && result.defined() && layoutOf(result)->hasPending())
      valueOf(result).record().widenedFrom = plan.widenedFrom;
    return number == 0 && !plan.choice.scatters.empty() ? scattered(result, plan.choice.scatters) : result;
  });
}

}  // namespace

Tensor published(Tensor result) {
  if (result.numel() != 1 || !isSharded(result) || layoutOf(result)->isWhole()) return result;
  compareBeforeReading(result);
  return laidOut(result, Layout::whole(layoutOf(result)->mesh(), result.sizes()));
}

bool runByRule(Invocation& invocation) {
  thread_local PlanCache<CallPlan> cache;
  const std::shared_ptr<const CallPlan> plan =
      invocation.known != nullptr ? makePlan(invocation)
                                  : cache.find(CallKey(invocation), [&] { return makePlan(invocation); });
  if (plan->way == CallPlan::Way::Fallback) return false;
  if (invocation.known != nullptr)
    DryRun::open()->hooked = plan->way == CallPlan::Way::Across || plan->way == CallPlan::Way::OnPieces;
  plan->way == CallPlan::Way::Across ? runAcross(invocation, *plan) : runOnPieces(invocation, *plan);
  return true;
}

}  // namespace shardwright
