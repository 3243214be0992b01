#include "passes/capture/invent.h"
#include <ATen/ops/empty_strided.h>

#include <ATen/core/LegacyTypeDispatch.h>

#include "plugin/layout/error.h"

namespace shardwright::passes {

bool isCustom(const Node& node) {
  constexpr std::array kOfPyTorch{"prim::", "prims::", "quantized::", "c10d::", "_c10d_functional"};
  const std::string& name = node.op.operator_name().name;
  return node.isOpaque() && !node.isView() &&
         std::ranges::none_of(kOfPyTorch, [&](const char* space) { return name.starts_with(space); });
}

void inventResults(const c10::OperatorHandle& op, Stack& stack) {
  const auto count = std::ssize(op.schema().arguments());
  Stack call(stack.end() - count, stack.end());
  stack.erase(stack.end() - count, stack.end());
  if (op.schema().returns().empty()) return;

  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  std::vector<std::pair<Tensor, Tensor>> operands;
  std::optional<at::Device> device;
  for (IValue& argument : call) {
    if (argument.isDevice()) device = std::exchange(argument, at::Device(at::kMeta)).toDevice();
    mapTensors(argument, [&](const Tensor& real) {
      if (!device || device->is_cpu()) device = real.device();
      const Tensor form = at::empty_strided(real.sizes(), real.strides(), real.options().device(at::kMeta));
      return operands.emplace_back(form, real).first;
    });
  }
  if (!op.hasKernelForDispatchKey(c10::DispatchKey::Meta))
    refuse(op.operator_name(), " has no fake kernel, which torch.library.register_fake would give it");
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &call);

  for (IValue& result : call) {
    mapTensors(result, [&](const Tensor& form) {
      for (const auto& [own, real] : operands)
        if (own.is_same(form)) return real;
      // Ones can be divided by and drawn from, and zero is an index of any table.
      return at::empty_strided(
                 form.sizes(), form.strides(),
                 form.options().device(form.is_meta() ? device.value_or(at::kCPU) : form.device()))
          .fill_(form.is_floating_point() ? 1 : 0);
    });
    stack.push_back(std::move(result));
  }
}

}  // namespace shardwright::passes
