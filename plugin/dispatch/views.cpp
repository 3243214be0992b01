// Running a view operator.
#include "plugin/dispatch/cache.h"
#include "plugin/tensor/ghost.h"

namespace shardwright {
namespace {

ViewPlanPtr makePlan(const Invocation& invocation, Value& source) {
  const Tensor& self = invocation.slots[0].tensor;
  const Entry& entry = *invocation.traits.entry;
  Call call = invocation.call();
  if (entry.viewsStorage) {
    TORCH_CHECK(source.piece().data.dtype() == self.dtype(), "[shardwright] ", invocation.traits.name,
                " cannot address a view whose dtype differs from its base's. Call .clone() on it first.");
    if (!call.given("storage_offset")) call["storage_offset"] = self.storage_offset();
  }
  const LayoutPtr& layout = source.piece().layout;
  call[0] = ghostOf(layout->shape(), source.strides(), source.offset(), self.scalar_type(),
                    self.storage().nbytes());
  return planView(entry, call, layout, source.isIrregular(), invocation.hint);
}

}  // namespace

void runView(Invocation& invocation) {
  const Traits& traits = invocation.traits;
  const Tensor& self = invocation.slots[0].tensor;
  const bool ofStorage = traits.entry->viewsStorage;
  Value& source = ofStorage ? valueOf(self).root() : valueOf(self);

  thread_local PlanCache<ViewPlan> cache;
  const auto make = [&] { return makePlan(invocation, source); };
  const ViewPlanPtr plan = ofStorage || invocation.known != nullptr ? make() : cache.find(invocation, make);
  const Tensor copy = plan->read ? plan->read(narrowedPiece(*plan, source.piece())) : Tensor();
  const auto output = [&](size_t k) {
    return wrap(c10::make_intrusive<Value>(share(source), plan, k, copy), traits.isView ? &self : nullptr);
  };

  invocation.stack.resize(invocation.first);
  if (traits.op.schema().returns()[0].type()->kind() == c10::TypeKind::ListType) {
    c10::List<Tensor> outputs;
    for (size_t k = 0; k < plan->outputs.size(); ++k) outputs.push_back(output(k));
    invocation.stack.emplace_back(std::move(outputs));
  } else {
    invocation.stack.emplace_back(output(0));
  }
}

}  // namespace shardwright
