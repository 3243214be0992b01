#include "plugin/tensor/value.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "plugin/comm/recording.h"
#include "plugin/training/bundle.h"
#include "plugin/training/graph_replays.h"

namespace shardwright {
namespace {

bool isScattered(const ViewRule::Output& output) {
  return output.layout->numel() == 1 && !output.layout->isWhole();
}

// One-element results are whole at once, so that one rank alone may read them.
void makeSingleElementsWhole(ViewPlan& plan) {
  if (plan.outputs.empty() || !std::ranges::all_of(plan.outputs, isScattered)) return;
  const Mesh& mesh = plan.source->mesh();
  if (plan.outputs.size() == 1 && !plan.read) {
    ViewRule::Output& output = plan.outputs[0];
    plan.narrow = std::exchange(output.local, [](const Tensor& copy) { return copy; });
    plan.narrowed = std::exchange(output.layout, Layout::whole(mesh, output.shape));
    plan.moveTo(output.layout);
    return;
  }
  const LayoutPtr whole = Layout::whole(mesh, plan.source->shape());
  const ViewPlanPtr onWhole = planView(*plan.entry, plan.call, whole, false, nullptr);
  plan.outputs = onWhole->outputs;
  plan.narrow = nullptr;
  plan.moveTo(whole);
}

}  // namespace

ViewPlanPtr planView(const Entry& entry, const Call& call, LayoutPtr source, bool irregular, LayoutPtr hint) {
  const Unrecorded planning;
  auto plan =
      std::make_shared<ViewPlan>(ViewPlan{{call, std::move(source), irregular, std::move(hint)}, &entry});
  // On the ghost, the operator checks its arguments and finds the geometry as it would on one device.
  forEachTensor(call.run().front(), [&](const Tensor& ghost, int) {
    plan->outputs.push_back({ghost.sizes().vec(), at::DimVector(ghost.strides()), ghost.storage_offset()});
  });
  entry.view(*plan);
  makeSingleElementsWhole(*plan);
  return plan;
}

Piece narrowedPiece(const ViewRule& plan, const Piece& source) {
  return plan.narrow ? Piece{plan.narrow(source.data), plan.narrowed} : source;
}

Value::Value(Piece piece, at::IntArrayRef strides, int64_t offset)
    : piece_(std::move(piece)), strides_(strides), offset_(offset), root_(this) {
  notePending();
}

void Value::notePending() {
  if (!piece_.layout->hasPending()) return;
  const at::Device device = piece_.data.device();
  const streams::MaybeStream now = streams::current(device);
  record_.inGraph = now && streams::severalInUse() && streams::isCapturing(device);
  if (now) record_.readers = {*now};
}

void Value::outwaitReaders() {
  if (!streams::severalInUse() || record().readers.empty()) return;
  for (const c10::Stream& reader : std::exchange(record().readers, {})) streams::follow(reader);
  streams::noteUse(root_->piece_.data);
}

Value::Value(ValuePtr source, ViewPlanPtr plan, size_t output, Tensor copy, Tensor data)
    : strides_(plan->outputs[output].strides),
      offset_(plan->outputs[output].offset),
      root_(source->root_),
      source_(std::move(source)),
      plan_(std::move(plan)),
      output_(output),
      copy_(std::move(copy)) {
  source_->shorten();
  depth_ = source_->depth_ + 1;
  takeView(std::move(data));
  if (copy_.defined() && !copy_.is_cpu()) replays::noteCopy(*root_, true);
}

void Value::release_resources() {
  record_.residence.reset();
  piece_ = {};
  record_ = {};
  source_.reset();
  plan_.reset();
  copy_.reset();
  hostCopy.reset();
}

void Value::takeView(Tensor data) {
  piece_ = {std::move(data), plan_->outputs[output_].layout};
  detached_ = plan_->read || source_->detached_;
  if (plan_->read) {
    record().hasDetachedViews = true;
    noticeRawWrites();
  }
  seenBuffers_ = record().buffers;
  seenStamp_ = record().stamp();
}

ViewPlanPtr Value::planOn(const LayoutPtr& layout) const {
  if (layout == plan_->source) return plan_;
  return plan_->entry == nullptr
             ? detour(*plan_, layout)
             : planView(*plan_->entry, plan_->call, layout, source_->isIrregular(), plan_->hint);
}

void Value::refresh() {
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  const Piece& source = source_->piece();
  plan_ = planOn(source.layout);
  copy_ = plan_->read ? plan_->read(narrowedPiece(*plan_, source)) : Tensor();
  takeView(plan_->outputs[output_].local(plan_->read ? copy_ : source.data));
  if (copy_.defined() && !copy_.is_cpu()) replays::noteCopy(*root_, false);
}

LayoutPtr Value::layout() {
  if (isRoot() || seenBuffers_ == record().buffers) return piece_.layout;
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  return planOn(source_->layout())->outputs[output_].layout;
}

bool Value::isMovable() const {
  return isRoot() && !record_.pinned && record_.weight == Weight::Activation && offset_ == 0 &&
         piece_.data.is_non_overlapping_and_dense();
}

bool Value::holdsBufferAlone() const {
  const Tensor& buffer = root_->piece_.data;
  size_t aliases = 0;
  for (const Value* value = this; value != nullptr; ++aliases) {
    const Tensor& data = value->piece_.data;
    size_t holders = 0;
    for (; value != nullptr && value->piece_.data.is_same(data); value = value->source_.get()) ++holders;
    if (data.use_count() != holders || !data.is_alias_of(buffer)) return false;
  }
  return buffer.storage().use_count() == aliases;
}

// Autograd tells the allocator of a gradient that changes streams, but sees only a storage without data.
void Value::meetStream() {
  Record& shared = record();
  const streams::MaybeStream now = streams::current(piece_.data.device());
  const bool foreign = shared.swappedOn && shared.swappedOn != now;
  if (foreign && std::exchange(shared.followedBy, now) != now) streams::follow(shared.swappedOn);
  if (now && root_->piece_.layout->hasPending() && std::ranges::count(shared.readers, *now) == 0)
    shared.readers.push_back(*now);
  if (foreign || inBackward()) streams::noteUse(piece_.data);
}

void Value::written() {
  ++record().writes;
  record().widenedFrom = {};
  if (const auto& state = record().parameter; state && state->bundle) state->bundle->noteWrite();
  // A copy may hold one element in several places, and only one was written. It must then be read anew.
  bool repeats = false;
  for (const Value* view = this; view->detached_; view = view->source_.get())
    repeats |= mayOverlap(view->source_->piece_.layout->shape(), view->source_->strides_) ||
               mayOverlap(view->piece_.layout->shape(), view->strides_);
  for (Value* view = this; view->detached_; view = view->source_.get()) {
    if (view->plan_->read)
      view->plan_->writeBack(view->copy_, narrowedPiece(*view->plan_, view->source_->piece_));
    if (!repeats) view->seenStamp_ = record().stamp();
  }
  if (detached_) noticeRawWrites();
}

void Value::swapIn(Piece piece) {
  if (record_.residence) offload::touch(*this);
  outwaitReaders();
  piece_ = {inOrder(piece.data, strides_), std::move(piece.layout)};
  ++record_.buffers;
  notePending();
  if (!piece_.layout->hasPending()) record_.widenedFrom = {};
  record_.followedBy = record_.swappedOn = streams::current(piece_.data.device());
}

Piece Value::replayedOn(const Piece& piece) const {
  if (isRoot()) return piece;
  const Piece source = source_->replayedOn(piece);
  const ViewPlanPtr plan = planOn(source.layout);
  const ViewRule::Output& output = plan->outputs[output_];
  return {output.local(plan->read ? plan->read(narrowedPiece(*plan, source)) : source.data), output.layout};
}

}  // namespace shardwright
