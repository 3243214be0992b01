// Running an operator on whole tensors, which is correct for every operator.
#include <ATen/ops/empty_strided.h>

#include <mutex>
#include <set>

#include "plugin/comm/environment.h"
#include "plugin/comm/traffic.h"
#include "plugin/dispatch/invocation.h"
#include "plugin/tensor/dry_run.h"

namespace shardwright {
namespace {

bool firstWarning(const char* name) {
  static std::mutex mutex;
  static std::set<std::string> warned;
  const std::lock_guard lock(mutex);
  return warned.insert(name).second;
}

bool isSpread(const Layout& layout) {
  for (int a = 0; a < layout.mesh().rank(); ++a)
    if (layout[a].isSplit() && layout.mesh().axes[a].size > 1) return layout.numel() > 1;
  return false;
}

bool sameGeometry(const Tensor& a, const Tensor& b) {
  return a.sizes() == b.sizes() && a.strides() == b.strides() && a.is_alias_of(b) &&
         a.storage_offset() == b.storage_offset();
}

// A cast of a replicated parameter is as blank as it was, and sums its gradient in the same dtype. One that
// Module.to makes, without gradients, will be the parameter.
void keepStanding(const Invocation& invocation) {
  if (invocation.slots.size() != 1) return;
  const Record& source = invocation.slots[0].value->record();
  const bool replaces = source.weight == Weight::Parameter && !at::GradMode::is_enabled();
  if (!replaces && !isBlank(source) && !source.gradientSumType) return;
  if (invocation.traits.name != std::string_view("aten::_to_copy")) return;
  const Tensor& result = invocation.args()[0].toTensor();
  if (!isSharded(result)) return;
  valueOf(result).record().gradientSumType = source.gradientSumType;
  if (replaces) valueOf(result).record().weight = Weight::Parameter;
  if (isBlank(source)) markBlank(valueOf(result).record());
}

bool copiesToMeta(const Invocation& invocation) {
  if (invocation.traits.name != std::string_view("aten::_to_copy") || isVirtual(*invocation.mesh))
    return false;
  const Call call = invocation.call();
  return call.given("device") && call["device"].toDevice().is_meta();
}

}  // namespace

void runWhole(Invocation& invocation) {
  const Traits& traits = invocation.traits;
  const Mesh& mesh = *invocation.mesh;
  c10::SmallVector<Tensor, 4> wholes;
  for (const auto& slot : invocation.slots) wholes.push_back(gathered(slot.tensor));

  // The operator may resize what it writes to, which must not reach the tensor's shallow copies.
  struct Write {
    const Invocation::Slot* slot;
    Tensor before, after;
  };
  c10::SmallVector<Write, 2> writes;
  for (size_t k = 0; k < wholes.size() && traits.writes; ++k) {
    const auto& slot = invocation.slots[k];
    if (!slot.written || slot.value == nullptr) continue;
    const Tensor before = wholes[k];
    if (slot.value->isDetached() && !writes.empty()) {
      wholes[k] = before.clone();
    } else if (traits.hasOut || traits.reshapesInPlace) {
      wholes[k] = before.alias();
    }
    writes.push_back({&slot, wholes[k].is_alias_of(before) ? before : wholes[k].alias(), wholes[k]});
  }
  invocation.substitute(wholes);
  invocation.runOperator();

  for (const auto& [slot, before, after] : writes) {
    if (!sameGeometry(before, after) && (traits.reshapesInPlace || before.sizes() != after.sizes())) {
      rebind(slot->tensor, wrapWhole(after, mesh));
    } else if (const Piece& piece = slot->value->piece();
               piece.layout->isWhole() && sameGeometry(piece.data, after)) {
      slot->value->written();
    } else {
      store(slot->tensor, {after, Layout::whole(mesh, after.sizes())});
    }
  }
  for (size_t k = 0; k < traits.returned.size(); ++k) {
    if (invocation.handBack(k)) continue;
    mapTensors(invocation.args()[k], [&](const Tensor& result) {
      const bool dense = result.layout() == at::kStrided && !result.is_quantized() && !result.is_nested() &&
                         (!result.is_meta() || isVirtual(mesh));
      if (!dense || isSharded(result)) return result;
      return wrapWhole(result._is_zerotensor() ? result.clone() : result, mesh);
    });
  }
  keepStanding(invocation);
}

void runFallback(Invocation& invocation) {
  const char* name = invocation.traits.name;
  // PyTorch's formulas for a tangent of zeros take this way to a result's shape.
  if (copiesToMeta(invocation)) {
    const Call call = invocation.call();
    const Tensor self = call.tensor(0);
    return invocation.finish(
        call.with(0, at::empty_strided(self.sizes(), self.strides(), self.options().device(at::kMeta)))
            .run());
  }
  int64_t bytes = 0;
  std::string operands;
  for (const auto& slot : invocation.slots) {
    if (slot.value == nullptr || !isSpread(*slot.value->lastLayout())) continue;
    bytes += slot.tensor.numel() * slot.tensor.element_size();
    if (operands.size() < 200) operands += (operands.empty() ? "" : ", ") + describe(slot.tensor);
  }
  if (bytes > 0 && DryRun::open() == nullptr) {
    TORCH_CHECK(!std::string_view(name).starts_with("c10d::"),
                "[shardwright] torch.distributed was given the split tensor ", operands,
                ". Pass it sw.local(x), or use sw.reshard.");
    TORCH_CHECK(!environmentFlag("SHARDWRIGHT_STRICT"), "[shardwright] ", name,
                " has no sharding rule for this call and would gather ", bytes, " bytes (", operands,
                "), which SHARDWRIGHT_STRICT forbids. Gather them yourself with sw.reshard, ",
                "or give the operator a rule with sw.register_rule.");
    traffic::remark("fallback", name);
    if (firstWarning(name)) {
      TORCH_WARN("[shardwright] ", name, " has no sharding rule for this call: gathering ", bytes, " bytes (",
                 operands, "). SHARDWRIGHT_STRICT=1 makes this an error.");
    }
  }
  runWhole(invocation);
}

}  // namespace shardwright
