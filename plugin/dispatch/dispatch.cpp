// The way of one operator call: which of the ways in invocation.h runs it.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/native/Resize.h>

#include "plugin/comm/check.h"
#include "plugin/comm/traffic.h"
#include "plugin/comm/watch.h"
#include "plugin/dispatch/call_subject.h"
#include "plugin/dispatch/checked_call.h"
#include "plugin/dispatch/host_copies.h"
#include "plugin/layout/error.h"
#include "plugin/tensor/dry_run.h"
#include "plugin/training/gradient.h"
#include "plugin/training/shared_random.h"

namespace shardwright {
namespace {

bool drawsNumbers(const Invocation& invocation, bool followsModel) {
  if (!invocation.traits.seeded || !(followsModel || SharedRandom::isNeeded(*invocation.mesh))) return false;
  return invocation.call().real("dropout_p", 1) > 0;
}

// Computes the results as new tensors and copies them. Where an out tensor has another dtype, it may decide
// how the operator computes, so then only the fallback is exact.
bool runThroughFunctional(Invocation& invocation) {
  const Traits& traits = invocation.traits;
  const Entry* entry = traits.functional ? traitsOf(*traits.functional).entry : nullptr;
  const bool decomposes = traits.functional && traits.functional->hasKernelForDispatchKey(
                                                   c10::DispatchKey::CompositeImplicitAutograd);
  if ((entry == nullptr && !decomposes) || traits.seeded) return false;
  Call call = invocation.call();
  const auto inputs = std::ssize(traits.functional->schema().arguments());
  const Stack outs(call.args.begin() + inputs, call.args.end());
  if (!std::ranges::all_of(outs, &IValue::isTensor)) return false;
  call.args.resize(inputs);
  const Stack results = Call{*traits.functional, call.args}.run();
  const auto fits = [](const IValue& result, const IValue& out) {
    return result.isTensor() && result.toTensor().defined() &&
           result.toTensor().dtype() == out.toTensor().dtype() &&
           result.toTensor().device() == out.toTensor().device();
  };
  if (!std::ranges::equal(results, outs, fits)) return false;
  for (size_t k = 0; k < outs.size(); ++k) {
    const Tensor &out = outs[k].toTensor(), &result = results[k].toTensor();
    if (at::native::resize_output_check(out, result.sizes())) {
      if (isSharded(out) && isSharded(result)) {
        rebind(out, result);
        continue;
      }
      out.resize_(result.sizes());
    }
    out.copy_(result);
  }
  invocation.finish(traits.returned.empty() ? Stack() : outs);
  return true;
}

void reshapeInPlace(Invocation& invocation) {
  const Tensor self = invocation.slots[0].tensor;
  rebind(self, Call{*invocation.traits.functional, invocation.call().args}.result());
  invocation.finish({self});
}

// Such a kernel sees only the pieces, and autograd must learn that the tensors themselves have changed.
void countVersions(const Invocation& invocation) {
  for (const Invocation::Slot& slot : invocation.slots)
    if (slot.written && slot.element >= 0 && !slot.tensor.is_inference())
      slot.tensor.unsafeGetTensorImpl()->bump_version();
}

bool runKernel(Invocation& invocation) {
  const Entry* entry = invocation.traits.entry;
  if (entry == nullptr || !entry->kernel || (invocation.whole && !entry->kernelTakesWhole)) return false;
  std::optional<Stack> results = entry->kernel(invocation.call());
  if (results) invocation.finish(std::move(*results));
  // A kernel may have made a plain target sharded; see plain_targets.h.
  if (auto& first = invocation.slots[0]; first.written && first.value == nullptr && isSharded(first.tensor))
    first.value = &valueOf(first.tensor);
  return results.has_value();
}

}  // namespace

Invocation::Invocation(const Traits& of, Stack& onStack)
    : traits(of), stack(onStack), first(stack.size() - traits.written.size()) {
  for (int arg = 0; arg < std::ssize(traits.written); ++arg) {
    forEachTensor(args()[arg], [&](const Tensor& tensor, int element) {
      slots.push_back(
          {arg, element, tensor, isSharded(tensor) ? &valueOf(tensor) : nullptr, traits.written[arg]});
    });
  }
  for (const Slot& slot : slots) {
    if (slot.value == nullptr) continue;
    const Mesh& own = slot.value->lastLayout()->mesh();
    TORCH_CHECK(mesh == nullptr || mesh == &own, "[shardwright] ", traits.name,
                " has operands on different meshes, ", mesh->name, " and ", own.name,
                ". Move one with sw.shard(sw.full(x), mesh, placements).");
    mesh = &own;
  }
  TORCH_INTERNAL_ASSERT(mesh != nullptr, traits.name,
                        " reached the sharded kernel without a sharded operand");
  for (const Slot& slot : slots) {
    watchGradient(slot.tensor);
    if (slot.value == nullptr) continue;
    if (slot.value->isDetached()) slot.value->noticeRawWrites();
    const Layout& layout = *slot.value->piece().layout;
    whole &= layout.isWhole();
    pending |= layout.hasPending();
  }
  if (traits.entry == nullptr) return;
  if (traits.entry->remembered && !whole) rememberLayout(slots[0].tensor);
  // A hinted view may give each rank a replica of one element, which a checkpoint's forward must not write
  // to.
  if (traits.entry->hinted && (!traits.isView || !at::GradMode::is_enabled() || DryRun::open() != nullptr))
    hint = gradientHint();
  if (hint && &hint->mesh() != mesh) hint = nullptr;
  whole &= !hint;
}

void Invocation::substitute(c10::SmallVectorImpl<Tensor>& tensors) {
  for (size_t k = 0; k < slots.size();)
    mapTensors(args()[slots[k].arg], [&](const Tensor&) { return std::move(tensors[k++]); });
}

void Invocation::runOperator() { known != nullptr ? finish(*known) : traits.op.callBoxed(stack); }

void Invocation::finish(Stack results) {
  stack.resize(first);
  std::ranges::move(results, std::back_inserter(stack));
}

bool Invocation::handBack(size_t k) {
  if (traits.returned[k] < 0) return false;
  const auto* slot = std::ranges::find(slots, traits.returned[k], &Slot::arg);
  if (slot != slots.end()) mapTensors(args()[k], [&](const Tensor&) { return (slot++)->tensor; });
  return true;
}

void run(Invocation& invocation) {
  const Traits& traits = invocation.traits;
  const Entry* entry = traits.entry;
  if (traits.hasOut && !invocation.whole) {
    if (!runThroughFunctional(invocation)) runFallback(invocation);
  } else if (!traits.hasOut && runKernel(invocation)) {
    return;
  } else if (entry != nullptr && entry->view) {
    traits.reshapesInPlace ? reshapeInPlace(invocation) : runView(invocation);
  } else if (invocation.whole) {
    runWhole(invocation);
  } else if (entry == nullptr || entry->steps.empty() || !runByRule(invocation)) {
    runFallback(invocation);
  }
}

void dispatch(const c10::OperatorHandle& op, Stack* stack) {
  const Traits& traits = traitsOf(op);
  if (offload::inUse() && !offload::InOperator::isOpen()) return dispatchOffloaded(traits, *stack);
  dispatchAs(traits, *stack, run);
}

void dispatchAs(const Traits& traits, Stack& stack, c10::function_ref<void(Invocation&)> way) {
  // A Python dispatch mode hides every key above its own, but operators that a kernel calls may be new too.
  std::optional<c10::impl::ForceDispatchKeyGuard> firstUses;
  if (const auto keys = c10::impl::tls_local_dispatch_key_set(); keys.excluded_.has(kFirstUseKey))
    firstUses.emplace(keys.included_, keys.excluded_.remove(kFirstUseKey));
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  const traffic::Cause cause(traits.name);
  Invocation invocation(traits, stack);
  std::optional<CheckedCall> checked;
  if (check::isOn()) checked.emplace(invocation);
  const CallSubject subject(invocation);

  std::optional<SharedRandom> random;
  if (drawsNumbers(invocation, subject.followsModel())) {
    const Call call = invocation.call();
    random.emplace(*invocation.mesh,
                   call.given("generator") ? std::optional(call["generator"].toGenerator()) : std::nullopt);
  }
  std::optional<FollowedOnHost> followed;
  if (traits.followedOnHost) followed.emplace(invocation);
  try {
    way(invocation);
    if (followed) followed->finish(invocation);
  } catch (const c10::Error& error) {
    watch::noteError(error.what_without_backtrace());
    throw;
  }
  if (traits.countsOwnVersions) countVersions(invocation);
}

}  // namespace shardwright
