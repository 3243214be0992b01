// A rank that waits in the program's own dist.barrier() will never come to our collective. To tell it from a
// slow one, c10d's operators are counted on their way through the dispatcher.
#include <torch/library.h>

#include "plugin/comm/watch.h"

namespace shardwright::watch {
namespace {

void countAndCall(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  if (const auto index = OwnCalls::isOpen() ? std::nullopt : schema.argumentIndexWithName("process_group")) {
    const auto group =
        torch::jit::peek(*stack, *index, schema.arguments().size()).toCustomClass<c10d::ProcessGroup>();
    if (!group->getDeviceTypes().empty()) noteProgramCall(group->getGroupName(), schema.name());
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
