#include "plugin/dispatch/host_copies.h"

#include <ATen/ops/stack.h>

#include "plugin/comm/recording.h"
#include "plugin/training/graph_replays.h"

namespace shardwright {

struct HostCopy {
  /// Makes the values when they are first needed.
  std::function<Tensor()> make;
  uint64_t stamp = 0, call = 0;
  bool wasRead = false;
  Tensor values;

  const Tensor& get() {
    if (make) values = std::exchange(make, nullptr)().to(at::kLong).contiguous();
    return values;
  }
};

namespace {

bool holdsIndices(const Tensor& tensor) {
  return isSharded(tensor) && (tensor.dtype() == at::kLong || tensor.dtype() == at::kInt);
}

// A checkpoint runs a part of a call again in backward.
uint64_t presentCall() { return inBackward() ? ~uint64_t{0} : replays::openCall(); }

// Memory that the program has had may have changed without a trace.
bool holdsInCall(Value& value) {
  const Record& record = value.record();
  const std::shared_ptr<HostCopy>& copy = value.hostCopy;
  return copy && copy->stamp == record.stamp() && copy->call != 0 && copy->call == presentCall() &&
         !record.rawWrites.enabled() && !record.exposure;
}

void leaveCopy(const Tensor& tensor, std::function<Tensor()> make) {
  Value& value = valueOf(tensor);
  value.hostCopy =
      std::make_shared<HostCopy>(HostCopy{std::move(make), value.record().stamp(), presentCall()});
}

}  // namespace

Tensor onHost(const Tensor& integers) {
  ++hostWork().reads;
  // One rank alone may have lost its copy, so all gather in any case.
  const Tensor whole = gathered(integers);
  const auto fetched = [&] { return whole.is_meta() ? Tensor() : whole.cpu().to(at::kLong).contiguous(); };
  if (!isSharded(integers)) return fetched();
  Value& value = valueOf(integers);
  const bool isKept = !whole.is_cpu() && !whole.is_meta();
  const bool inFormula = inBackward() && !at::GradMode::is_enabled();
  const bool holds = isKept && (holdsInCall(value) || (inFormula && value.hostCopy &&
                                                       value.hostCopy->stamp == value.record().stamp()));
  if (!holds) {
    leaveCopy(integers, nullptr);
    if (isKept) value.hostCopy->values = fetched();
  }
  value.hostCopy->wasRead = true;
  return isKept ? value.hostCopy->get() : fetched();
}

bool wasReadOnHost(const Tensor& integers) {
  return isSharded(integers) && valueOf(integers).hostCopy && valueOf(integers).hostCopy->wasRead;
}

FollowedOnHost::FollowedOnHost(const Invocation& invocation) {
  const Tensor& self = invocation.slots[0].tensor;
  if (invocation.slots[0].arg != 0 || !holdsIndices(self) || self.is_cpu() || self.is_meta() ||
      presentCall() == 0 || isRecording() || streams::isCapturing(self.device()))
    return;
  if (invocation.traits.returned.size() == 2) {
    sorts_ = !invocation.whole && self.dim() == 1;
    return;
  }
  const auto isNumber = [](const auto& slot) {
    return slot.tensor.unsafeGetTensorImpl()->is_wrapped_number();
  };
  if (!holdsInCall(valueOf(self)) ||
      !std::all_of(invocation.slots.begin() + 1, invocation.slots.end(), isNumber))
    return;
  operand_ = valueOf(self).hostCopy;
  call_ = invocation.call().with(0, IValue());
  for (const char* name : {"device", "pin_memory"})
    if (call_->given(name)) (*call_)[name] = IValue();
}

void FollowedOnHost::finish(const Invocation& invocation) const {
  if (!sorts_ && !call_) return;
  const Tensor result = invocation.args()[0].toTensor();
  if (!holdsIndices(result)) return;
  if (call_) {
    // The CPU counts only floating numbers.
    const bool counts = invocation.traits.name == std::string_view("aten::histc");
    const at::ScalarType dtype = counts ? at::kDouble : invocation.slots[0].tensor.scalar_type();
    return leaveCopy(result, [call = *call_, operand = operand_, dtype] {
      return call.with(0, operand->get().to(dtype)).result();
    });
  }
  const Tensor order = invocation.args()[1].toTensor();
  if (!layoutOf(result)->isWhole()) return;
  const auto both = std::make_shared<HostCopy>(
      HostCopy{[kept = at::stack({pieceOf(result), pieceOf(order)})] { return kept.cpu(); }});
  leaveCopy(result, [both] { return both->get()[0]; });
  leaveCopy(order, [both] { return both->get()[1]; });
}

}  // namespace shardwright
