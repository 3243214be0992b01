// Reading and writing a sharded tensor under a layout that is not its own.
#include <mutex>

#include "plugin/layout/reading.h"
#include "plugin/tensor/dry_run.h"
#include "plugin/training/buckets.h"
#include "plugin/training/gathered_parameters.h"
#include "plugin/training/gradient.h"
#include "plugin/training/graph_replays.h"

namespace shardwright {
namespace {

// The latest gather. Keeping only one bounds the memory that sharing costs.
struct SharedGather {
  std::mutex mutex;
  c10::weak_intrusive_ptr<Value> root{ValuePtr()};
  uint64_t stamp = 0, era = 0;
  streams::MaybeStream stream;
  Piece piece;
};

SharedGather& sharedGather() {
  static auto* const latest = new SharedGather;
  return *latest;
}

void settle(Value& value, const Layout& wanted) {
  Value& root = value.root();
  if (!settlesRoot(value.lastLayout()->numel(), root.lastLayout()->numel()) || !root.canSettle()) return;
  if (!wanted.hasPending()) sumBucket(root);
  value.piece();
  const Memory memory = value.holdsBufferAlone() ? Memory::Spare : Memory::Needed;
  const Piece now = root.piece();
  const LayoutPtr settled = settledFor(*now.layout, wanted);
  if (settled == now.layout) return;
  root.outwaitReaders();
  root.swapIn({transfer(now, settled, root.record().travelType(), memory), settled});
}

// Gathers the root and takes the view of that, so that all views of one value share the gather.
Piece gatherRoot(Value& value, AxisSet axes) {
  Value& root = value.root();
  const LayoutPtr layout = gatheredOn(*root.lastLayout(), axes);
  SharedGather& latest = sharedGather();
  const streams::MaybeStream stream = streams::current(root.piece().data.device());
  const uint64_t era = replays::era(root.piece().data.device());
  const std::lock_guard lock(latest.mutex);
  // Autocast makes a cast for each product that reads a value, and these share the gather too.
  const auto [source, stamp] = isFreshCast(root)
                                   ? *root.record().origin
                                   : CastOrigin{c10::weak_intrusive_ptr(share(root)), root.record().stamp()};
  if (latest.root != source || latest.stamp != stamp || latest.piece.layout != layout ||
      latest.piece.data.dtype() != root.piece().data.dtype() || latest.stream != stream ||
      latest.era != era) {
    latest.piece = {};
    latest.piece = {inOrder(transfer(root.piece(), layout), root.strides()), layout};
    latest.root = source;
    latest.stamp = stamp;
    latest.stream = stream;
    latest.era = era;
  }
  return value.replayedOn(latest.piece);
}

}  // namespace

Tensor obtain(const Tensor& tensor, const LayoutPtr& layout) {
  if (!isSharded(tensor)) return transfer(pieceOn(tensor, layout->mesh()), layout);
  Value& value = valueOf(tensor);
  if (DryRun* dry = DryRun::open())
    if (Tensor noted = dry->read(value, layout, true); noted.defined()) return noted;
  if (value.piece().layout->hasPending()) settle(value, *layout);
  const Piece& piece = value.piece();
  if (piece.layout == layout) return piece.data;

  Record& record = value.record();
  if (const AxisSet axes = gatheredAxes(*piece.layout, *layout); axes != 0) {
    // Of a part, such as one row, only that part travels.
    const bool spansRoot = !value.isDetached() && layout->numel() == value.root().lastLayout()->numel();
    if (spansRoot) value.noticeRawWrites();
    if (record.weight == Weight::Parameter && spansRoot)
      return transfer(value.replayedOn(gatherStored(value.root(), axes)), layout);
    if (spansRoot) {
      record.gathered |= axes;
      // The consumers' gradients are pending sums: they add up at the base and are scattered once.
      const Tensor base = tensor.is_view() ? Tensor(at::TensorBase(tensor._base())) : tensor;
      rememberLayout(isSharded(base) ? base : tensor, isFreshCast(value.root()));
      return transfer(gatherRoot(value, axes), layout);
    }
  }
  return transfer(piece, layout, record.travelType());
}

Tensor laidOut(const Tensor& tensor, const LayoutPtr& layout) {
  if (isSharded(tensor) && layoutOf(tensor) == layout) return tensor;
  return wrap(obtain(tensor, layout), layout, tensor.strides());
}

Tensor gathered(const Tensor& tensor) {
  if (!isSharded(tensor)) return tensor;
  if (const Piece& own = valueOf(tensor).piece(); own.layout->isWhole()) return own.data;
  const LayoutPtr now = layoutOf(tensor), whole = Layout::whole(now->mesh(), now->shape());
  if (DryRun* dry = DryRun::open())
    if (Tensor noted = dry->read(valueOf(tensor), whole, false); noted.defined()) return noted;
  if (now->hasPending()) settle(valueOf(tensor), *whole);
  const Piece& piece = valueOf(tensor).piece();
  return piece.layout == whole ? piece.data : inOrder(transfer(piece, whole), tensor.strides());
}

void store(const Tensor& tensor, const Piece& piece) {
  const Piece now = pieceOn(tensor, piece.layout->mesh());
  if (!isSharded(tensor)) {
    tensor.copy_(transfer(piece, now.layout));
    return;
  }
  Value& value = valueOf(tensor);
  // A tensor that nobody laid out takes a new layout, unless that would undo a split.
  bool adopts = value.isMovable() && now.layout != piece.layout;
  for (int a = 0; a < now.layout->mesh().rank(); ++a)
    adopts &= !(*now.layout)[a].isSplit() || (*piece.layout)[a].isSplit();
  if (adopts) {
    value.swapIn(piece);
  } else {
    now.data.copy_(transfer(piece, now.layout));
  }
  value.written();
}

}  // namespace shardwright
