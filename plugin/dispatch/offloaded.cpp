// An operator's call in a program that offloads.
#include <ATen/core/LegacyTypeDispatch.h>

#include "plugin/dispatch/invocation.h"
#include "plugin/offload/pools.h"

namespace shardwright {
namespace {

// Of the wholes in the first list, for one call on a part of the lists.
constexpr int64_t kMostRunBytes = 64 << 20;

// Where to cut the lists of a call that would otherwise need all its offloaded tensors at once.
Shape endsOfRuns(const Traits& traits, at::ArrayRef<IValue> args) {
  if (!traits.takesLists) return {};
  const auto* leading = std::ranges::find_if(args, &IValue::isTensorList);
  bool offloaded = false, alike = leading != args.end();
  for (const IValue& value : args) {
    forEachTensor(value, [&](const Tensor& tensor, int k) {
      offloaded |= offload::poolOf(tensor).has_value();
      alike &= k >= 0 || tensor.numel() == 1;
    });
    if (alike && value.isList() && !value.toListRef().empty())
      alike = value.toListRef().size() == leading->toListRef().size();
  }
  if (!offloaded || !alike) return {};
  Shape ends;
  int64_t bytes = 0;
  forEachTensor(*leading, [&](const Tensor& tensor, int k) {
    if (k > 0 && bytes >= kMostRunBytes) {
      ends.push_back(k);
      bytes = 0;
    }
    bytes += std::max<int64_t>(tensor.numel() * tensor.element_size(), kMostRunBytes / 8);
  });
  if (!ends.empty()) ends.push_back(std::ssize(leading->toListRef()));
  return ends;
}

void runInParts(const Traits& traits, Stack& stack, size_t first, const Shape& ends) {
  const Stack all(stack.begin() + static_cast<int64_t>(first), stack.end());
  stack.resize(first);
  int64_t begin = 0;
  for (const int64_t end : ends) {
    Stack part = all;
    for (IValue& value : part) {
      if (!value.isList() || value.toListRef().empty()) continue;
      c10::impl::GenericList own(value.toList().elementType());
      for (const IValue& entry : value.toListRef().slice(begin, end - begin)) own.push_back(entry);
      value = own;
    }
    const at::AutoDispatchBelowADInplaceOrView belowAutograd;
    traits.op.callBoxed(part);
    for (size_t k = 0; k < part.size(); ++k)
      begin == 0 ? stack.push_back(part[k]) : stack[first + k].toList().append(part[k].toList());
    begin = end;
  }
}

}  // namespace

void dispatchOffloaded(const Traits& traits, Stack& stack) {
  const size_t first = stack.size() - traits.written.size();
  if (const Shape ends = endsOfRuns(traits, at::ArrayRef(stack).slice(first)); !ends.empty())
    return runInParts(traits, stack, first, ends);
  {
    const offload::InOperator running;
    dispatch(traits.op, &stack);
    if (const auto pool = offload::poolOfResults(); pool && !traits.writes && !traits.isView)
      for (const IValue& result : at::ArrayRef(stack).slice(first))
        forEachTensor(result, [&](const Tensor& tensor, int) { offload::enrol(tensor, *pool); });
  }
  offload::trim();
}

}  // namespace shardwright
