#include "plugin/training/sum_bucket.h"
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty.h>

#include <ATen/core/LegacyTypeDispatch.h>

#include "plugin/comm/lockstep.h"
#include "plugin/comm/traffic.h"

namespace shardwright {
namespace {

// Members move in whenever this part of the expected buffer has come.
constexpr int64_t kInstalments = 16;

int64_t nominalBytesOf(Value& value) {
  return nominalBytes(*value.lastLayout(), value.piece().data.scalar_type());
}

}  // namespace

int64_t nominalBytes(const Layout& layout, at::ScalarType dtype) {
  int64_t bytes = layout.numel() * static_cast<int64_t>(c10::elementSize(dtype));
  for (int a = 0; a < layout.mesh().rank(); ++a)
    bytes /= layout[a].isSplit() ? layout.mesh().axes[a].size : 1;
  return bytes;
}

std::vector<const Axis*> pendingAxes(const Layout& layout) {
  std::vector<const Axis*> axes;
  for (int a = 0; a < layout.mesh().rank(); ++a)
    if (layout[a].isPending() && layout.mesh().axes[a].size > 1) axes.push_back(&layout.mesh().axes[a]);
  return axes;
}

SumBucket::SumBucket(Value& first, bool last, std::shared_ptr<int64_t> size)
    : options_(first.piece().data.options()),
      mesh_(&first.lastLayout()->mesh()),
      axes_(pendingAxes(*first.lastLayout())),
      sumType_(first.record().sumType),
      stream_(streams::current(options_.device())),
      last_(last),
      size_(std::move(size)) {}

bool SumBucket::isAlone(Value& value) {
  const std::vector<const Axis*> axes = pendingAxes(*value.lastLayout());
  return axes.empty() || nominalBytesOf(value) >= axes.back()->backend.aloneBytes;
}

bool SumBucket::suits(Value& value, bool last) const {
  const Tensor& data = value.piece().data;
  return &value.lastLayout()->mesh() == mesh_ && pendingAxes(*value.lastLayout()) == axes_ &&
         data.dtype() == options_.dtype() && data.device() == options_.device() &&
         value.record().sumType == sumType_ && last == last_ && streams::current(data.device()) == stream_;
}

void SumBucket::add(Value& value) {
  members_.push_back({c10::weak_intrusive_ptr<Value>(share(value)), value.lastLayout(), elements_});
  nominalBytes_ += nominalBytesOf(value);
  elements_ += product(value.lastLayout()->localShape());
  // Where the buffer's size is known, gradients move in as they come, so that they are never all held twice.
  if (!last_ || axes_.empty() || !axes_.back()->backend.bundles || elements_ >= *size_ ||
      (elements_ - members_[movedIn_].offset) * kInstalments < *size_)
    return;
  const c10::InferenceMode ordinary(false);
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  if (!sum_.defined()) sum_ = at::empty({*size_}, options_);
  if (elements_ <= sum_.numel())
    moveIn(std::span(members_).subspan(std::exchange(movedIn_, members_.size())), false);
}

void SumBucket::start() {
  if (members_.empty()) return;
  const traffic::Cause cause("gradient");
  const Subject subject(lockstep::kBucketLabel, 0);
  const c10::InferenceMode ordinary(false);
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  streams::runOn(stream_, [&] {
    const std::vector<Member> members = std::exchange(members_, {});
    *size_ = elements_;
    if (members.size() == 1 && !sum_.defined()) sum_ = unsharedMemory(members[0]);
    sum_ = sum_.defined() && sum_.numel() >= elements_ ? sum_.narrow(0, 0, elements_)
                                                       : at::empty({elements_}, options_);
    moveIn(members, true);
    for (const Axis* axis : axes_) {
      const auto sum = [&] { sumInPlace(sum_, *axis, sumType_); };
      axis == axes_.back() ? flight_.start(sum) : sum();
    }
  });
}

void SumBucket::finish() {
  if (!members_.empty() || !sum_.defined()) return;
  streams::runOn(stream_, [&] { flight_.wait(); });
  sum_.reset();
}

// The member's piece as a flat tensor, if nobody else could see it change.
Tensor SumBucket::unsharedMemory(const Member& member) const {
  const ValuePtr value = member.value.lock();
  if (!value || value->record().bucket.get() != this || value->lastLayout() != member.layout) return {};
  const Tensor& data = value->piece().data;
  value->outwaitReaders();
  const bool unshared = value->holdsBufferAlone() && !data.is_conj() && !data.is_neg() &&
                        !data.is_inference() &&
                        hasStrides(data, denseStrides(data.sizes(), value->strides()));
  return unshared ? data.as_strided({data.numel()}, {1}) : Tensor();
}

void SumBucket::moveIn(std::span<const Member> members, bool forGood) {
  std::vector<Tensor> slots, sources;
  for (const Member& member : members) {
    const Shape& shape = member.layout->localShape();
    const Tensor part = sum_.narrow(0, member.offset, product(shape));
    // One that is gone keeps its place, as another rank may still have it.
    const ValuePtr value = member.value.lock();
    const bool ours = value && value->record().bucket.get() == this;
    if (!ours || value->lastLayout() != member.layout) {
      if (forGood) part.zero_();
      if (ours) value->record().bucket = nullptr;
      continue;
    }
    const Tensor piece = part.as_strided(shape, denseStrides(shape, value->strides())),
                 &now = value->piece().data;
    if (piece.numel() > 0 && (!piece.is_alias_of(now) || piece.storage_offset() != now.storage_offset())) {
      slots.push_back(piece);
      sources.push_back(now.resolve_conj().resolve_neg());
    }
    value->swapIn({piece, forGood ? member.layout->settled() : member.layout});
    value->record().arriving = forGood;
  }
  if (!slots.empty()) at::_foreach_copy_(slots, sources);
}

}  // namespace shardwright
