// Keeping chains of views short, so that `stream = stream[4:]` costs the same however often it is repeated.
#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>

#include "plugin/layout/error.h"
#include "plugin/tensor/value.h"

namespace shardwright {
namespace {

constexpr int kShortChain = 32, kLongestChain = 1024;

// Takes `part` of any tensor that lies in memory as `piece` does.
LocalView sameStrides(const Tensor& part, const Tensor& piece) {
  return [sizes = part.sizes().vec(), strides = part.strides().vec(), expected = piece.strides().vec(),
          shift = part.numel() == 0 ? 0 : part.storage_offset() - piece.storage_offset()](const Tensor& now) {
    TORCH_INTERNAL_ASSERT(hasStrides(now, expected));
    return now.as_strided(sizes, strides, now.storage_offset() + shift);
  };
}

// The strides may leave gaps, or overlap.
Tensor copyWithStrides(const Tensor& values, at::IntArrayRef strides) {
  const auto span = static_cast<int64_t>(at::detail::computeStorageNbytes(values.sizes(), strides, 1));
  Tensor copy = at::empty({span}, values.options()).as_strided(values.sizes(), strides);
  Tensor to = copy, from = values;
  for (int64_t d = 0; d < values.dim(); ++d) {
    if (strides[d] != 0) continue;
    to = to.slice(d, 0, 1);
    from = from.slice(d, 0, 1);
  }
  to.copy_(from);
  return copy;
}

}  // namespace

// Views that neither read a copy nor change the dtype only pick strides of their source's piece.
void Value::shorten() {
  if (depth_ < kShortChain) return;
  const auto onlyPicks = [](const Value& view) {
    return view.source_ && !view.plan_->read && readsAlike(view.piece_.data, view.source_->piece_.data);
  };
  Value* start = this;
  while (onlyPicks(*start)) start = start->source_.get();
  if (start->depth_ >= kLongestChain)
    refuse("this is a view of a view, and so on, through more than ", kLongestChain,
           " steps that each fetch other ranks' data or change the dtype. Call .clone() on one of them.");
  if (start == this || start == source_.get()) return;
  const Piece& from = start->piece_;
  auto shortcut = std::make_shared<ViewPlan>(ViewPlan{{plan_->call, from.layout, plan_->irregular},
                                                      nullptr,
                                                      from.layout,
                                                      at::DimVector(from.data.strides())});
  shortcut->outputs = {plan_->outputs[output_]};
  shortcut->outputs[0].local = sameStrides(piece_.data, from.data);
  plan_ = std::move(shortcut);
  output_ = 0;
  depth_ = start->depth_ + 1;
  source_ = ValuePtr::unsafe_reclaim_from_nonowning(start);
}

ViewPlanPtr detour(const ViewPlan& shortcut, LayoutPtr source) {
  auto plan = std::make_shared<ViewPlan>(shortcut);
  plan->source = std::move(source);
  plan->read = [layout = plan->madeFor, strides = plan->madeForStrides](const Piece& piece) {
    return copyWithStrides(transfer(piece, layout), strides);
  };
  plan->writeBack = [layout = plan->madeFor](const Tensor& copy, const Piece& piece) {
    putBack(piece.data, transfer({copy, layout}, piece.layout));
  };
  return plan;
}

}  // namespace shardwright
