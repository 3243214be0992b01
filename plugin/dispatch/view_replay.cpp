// How autograd makes a view again, after a write to it or to its base.
//
// Its own way is as_strided, whose backward would gather. So each view is left the plans of its operators.
#include <ATen/ops/_conj_ops.h>
#include <ATen/ops/_neg_view_ops.h>
#include <ATen/ops/_reshape_alias_ops.h>
#include <ATen/ops/alias_ops.h>
#include <ATen/ops/diagonal_ops.h>
#include <ATen/ops/expand_ops.h>
#include <ATen/ops/permute_ops.h>
#include <ATen/ops/select_ops.h>
#include <ATen/ops/slice_ops.h>
#include <ATen/ops/squeeze_ops.h>
#include <ATen/ops/t_ops.h>
#include <ATen/ops/transpose_ops.h>
#include <ATen/ops/unfold_ops.h>
#include <ATen/ops/unsqueeze_ops.h>
#include <ATen/ops/view_as_complex_ops.h>
#include <ATen/ops/view_as_real_ops.h>
#include <ATen/ops/view_ops.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/library.h>

#include "plugin/dispatch/invocation.h"
#include "plugin/training/gradient.h"

namespace shardwright {
namespace {

// A longer chain starts afresh from its strides, so that it is copied in bounded time.
constexpr size_t kReplayedSteps = 16;

struct ViewReplay final : torch::autograd::ViewFunc {
  c10::SmallVector<ViewPlanPtr, 4> steps;
  int64_t baseOffset = 0;

  // The first step's source is the base, unless the chain started afresh or the base was reshaped in place.
  Tensor operator()(const Tensor& base) const override {
    const ForwardAgain unhinted;
    const Tensor first = steps[0]->call.tensor(0);
    const int64_t shift = first.storage_offset() - baseOffset;
    Tensor view = base.sizes() == first.sizes() && hasStrides(base, first.strides()) && shift == 0
                      ? base
                      : base.as_strided(first.sizes(), first.strides(), base.storage_offset() + shift);
    for (const ViewPlanPtr& step : steps) view = step->call.with(0, view).result();
    return view;
  }

  std::unique_ptr<ViewFunc> clone_and_set(std::optional<std::vector<c10::SymInt>> /*numbers*/,
                                          std::optional<std::vector<Tensor>> /*tensors*/) const override {
    return std::make_unique<ViewReplay>(*this);
  }
};

Tensor cannotInvertView(const Tensor& /*view*/) {
  TORCH_CHECK(false, "[shardwright] a view of a sharded tensor cannot be turned back into its base.");
}

void leaveReplay(const Tensor& source, const Tensor& view) {
  torch::autograd::ViewInfo* info = internals::backwardViewOf(view);
  if (info == nullptr || !isSharded(view) || !valueOf(view).isViewOf(valueOf(source))) return;
  const bool byStrides = readsAlike(source, info->base_);
  // Autograd never makes a view again that was made without it.
  if (!at::GradMode::is_enabled() && byStrides && readsAlike(view, source)) return info->view_fn_.reset();
  const torch::autograd::ViewInfo* earlier = internals::backwardViewOf(source);
  const auto* before =
      earlier != nullptr ? dynamic_cast<const ViewReplay*>(earlier->view_fn_.get()) : nullptr;
  if (before == nullptr && !byStrides) return;
  const bool goesOn = before != nullptr && (before->steps.size() < kReplayedSteps || !byStrides);
  auto replay = goesOn ? std::make_unique<ViewReplay>(*before) : std::make_unique<ViewReplay>();
  if (!goesOn) replay->baseOffset = info->base_.storage_offset();
  replay->steps.push_back(valueOf(view).plan());
  info->view_fn_ = std::move(replay);
  info->rev_view_fn_ = cannotInvertView;
}

template <class Op, class Schema = typename Op::schema>
struct AboveView;

template <class Op, class... Args>
struct AboveView<Op, Tensor(const Tensor&, Args...)> {
  static Tensor run(c10::DispatchKeySet keys, const Tensor& self, Args... args) {
    [[maybe_unused]] static const bool adopted =
        (adoptOperator(c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name)), true);
    Tensor view = Op::redispatch(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kFirstUseKey),
                                 self, std::move(args)...);
    if (isSharded(self)) leaveReplay(self, view);
    return view;
  }
};

template <class... Ops>
void replayViews(torch::Library& library) {
  (library.impl(c10::toString(c10::OperatorName(Ops::name, Ops::overload_name)).c_str(),
                TORCH_FN(AboveView<Ops>::run)),
   ...);
}

}  // namespace

// Autograd refuses writes to the results of split and unbind, so those need no replay.
SHARDWRIGHT_FIRST_USE_IMPL(aten, m) {
  namespace op = at::_ops;
  replayViews<op::alias, op::_conj, op::_neg_view, op::view_as_real, op::view_as_complex, op::t,
              op::transpose_int, op::permute, op::unsqueeze, op::squeeze, op::squeeze_dim, op::squeeze_dims,
              op::view, op::_reshape_alias, op::expand, op::slice_Tensor, op::select_int, op::diagonal,
              op::unfold>(m);
}

}  // namespace shardwright
