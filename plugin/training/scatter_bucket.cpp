#include "plugin/training/scatter_bucket.h"
#include <ATen/ops/_foreach_add.h>

#include <ATen/core/LegacyTypeDispatch.h>

#include "plugin/comm/lockstep.h"
#include "plugin/comm/traffic.h"

namespace shardwright {

void ScatterBucket::add(const Tensor& parameter, const Piece& addend, const LayoutPtr& layout, int axis) {
  Tensor& gradient = parameter.mutable_grad();
  deliveries_.push_back(
      {parameter, gradient.defined() ? std::optional(valueOf(gradient).record().writes) : std::nullopt});
  if (gradient.defined()) {
    gradient.unsafeGetTensorImpl()->bump_version();
  } else {
    const Piece unread{addend.data.new_empty({}).expand(layout->localShape()), layout};
    gradient =
        wrap(c10::make_intrusive<Value>(unread, denseStrides(parameter.sizes(), parameter.strides()), 0));
  }
  Record& record = valueOf(gradient).record();
  record.sumType = kind_.sumType;
  record.bucket = shared_from_this();
  record.arriving = true;
  gradients_.push_back(share(valueOf(gradient)));
  parcels_.push_back(parcelOf(*layout, *addend.layout, axis, kind_.dtype));
  data_.push_back(addend.data);
}

void ScatterBucket::start() {
  if (std::exchange(started_, true)) return;
  const traffic::Cause cause("gradient");
  const Subject subject(lockstep::kBucketLabel, 0);
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  streams::runOn(kind_.stream, [&] {
    flight_.start([&] { data_ = scatterParcels(data_, parcels_, *kind_.axis, kind_.sumType); });
  });
}

void ScatterBucket::finish() {
  if (gradients_.empty()) return;
  start();
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  streams::runOn(kind_.stream, [&] {
    flight_.wait();
    std::vector<Tensor> totals, addends;
    for (size_t k = 0; k < gradients_.size(); ++k) {
      Value& gradient = *gradients_[k];
      gradient.record().arriving = false;
      gradient.record().bucket = nullptr;
      if (deliveries_[k].writesBefore) {
        totals.push_back(gradient.piece().data);
        addends.push_back(data_[k]);
        gradient.written();
      } else {
        gradient.swapIn({data_[k], gradient.lastLayout()});
      }
    }
    if (!totals.empty()) at::_foreach_add_(totals, addends);
  });
  gradients_.clear();
  data_.clear();
}

}  // namespace shardwright
