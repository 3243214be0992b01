// A rank that waits in the program's own dist.barrier() will never come to our collective, and NCCL would
// pair the two. So c10d's operators are followed on their way through the dispatcher.
#include <torch/library.h>

#include "plugin/comm/lockstep.h"
#include "plugin/comm/watch.h"

namespace shardwright::watch {
namespace {

void countAndCall(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const auto argument = [&](const char* name) {
    const auto index = schema.argumentIndexWithName(name);
    return index ? torch::jit::peek(*stack, *index, schema.arguments().size()) : c10::IValue();
  };
  if (!OwnCalls::isOpen()) {
    const c10::IValue async = argument("async_op");
    const auto group = argument("process_group").toCustomClass<c10d::ProcessGroup>();
    // A monitored barrier has a timeout of its own, which a meeting would not keep.
    const std::optional<Axis> shared = async.isBool() ? axisOnStreams(*group) : std::nullopt;
    if (async.isBool() && async.toBool()) {
      if (shared && !keys.has_backend(c10::BackendComponent::CPUBit)) lockstep::noteUnawaited(*shared);
    } else {
      if (shared) lockstep::precede(*shared, "the program's own " + schema.name(), 0);
      if (!group->getDeviceTypes().empty()) noteProgramCall(group->getGroupName(), schema.name());
    }
  }
  constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  op.redispatchBoxed(keys & kBelow, stack);
}

}  // namespace

void countProgramCalls() {
  auto* const library =
      new torch::Library(torch::Library::IMPL, "c10d", c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
  for (const char* name :
       {"_allgather_base_", "_reduce_scatter_base_", "allgather_", "allgather_coalesced_",
        "allgather_into_tensor_coalesced_", "allreduce_", "allreduce_coalesced_", "alltoall_",
        "alltoall_base_", "barrier", "broadcast_", "gather_", "monitored_barrier_", "reduce_",
        "reduce_scatter_", "reduce_scatter_tensor_coalesced_", "scatter_"})
    library->impl(name, torch::CppFunction::makeFromBoxedFunction<&countAndCall>());
}

}  // namespace shardwright::watch
