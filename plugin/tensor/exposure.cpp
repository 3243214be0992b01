// Noticing writes that no version counter sees: through .data, NumPy or the pointer of a piece.
//
// One rank alone may take sw.local(x) to read it, so that cannot end a copy's life: the others would not join
// the next gather. Instead, a piece that the program has seen is hashed, and compared before a copy is
// reused. Only the comparison waits for a GPU. It is made at most once in a model's call, unless the piece
// was handed out during that call, and never in backward.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/arange.h>

#include "plugin/comm/recording.h"
#include "plugin/tensor/value.h"
#include "plugin/training/graph_replays.h"

namespace shardwright {

struct Exposure {
  /// Of the root's piece, when it had this stamp and this buffer.
  Tensor hash;
  uint64_t stamp = 0, buffers = 0;
  /// The model's calls in which the memory was last handed out, and last hashed.
  uint64_t givenIn = 0, hashedIn = 0;

  bool knows(const Record& record) const {
    return hash.defined() && stamp == record.stamp() && buffers == record.buffers;
  }
  void keep(Tensor now, const Record& record) {
    hash = std::move(now);
    stamp = record.stamp();
    buffers = record.buffers;
    hashedIn = replays::openCall();
  }
};

namespace {

bool canHashNow(const Tensor& piece) {
  return !piece.is_meta() && !piece.key_set().has(c10::DispatchKey::Python) && !isRecording() &&
         !streams::isCapturing(piece.device());
}

// The sum of the words, each scrambled with its position, in arithmetic that wraps around.
Tensor hashOfMemory(const Tensor& piece) {
  constexpr auto kOdd = static_cast<int64_t>(0x9E3779B97F4A7C15U);
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  Tensor words = flat(piece).as_strided({piece.numel()}, {1}).view(at::kByte);
  if (words.numel() % 4 == 0 && words.storage_offset() % 4 == 0) words = words.view(at::kInt);
  const Tensor mixed = at::arange(words.numel(), words.options().dtype(at::kLong));
  mixed.mul_(kOdd).add_(words).mul_(kOdd);
  return mixed.bitwise_xor_(mixed.bitwise_right_shift(29)).mul_(kOdd).sum();
}

// A parameter is used at every step, so it is watched only while the program holds an alias.
bool hasOnlyGathers(const Record& record) {
  return record.weight == Weight::Parameter && !record.hasDetachedViews;
}

}  // namespace

void Value::expose() {
  Record& shared = record();
  if (!shared.exposure) shared.exposure = std::make_shared<Exposure>();
  Exposure& exposure = *shared.exposure;
  exposure.givenIn = replays::openCall();
  exposure.hashedIn = 0;
  const Tensor& piece = root_->piece().data;
  if (shared.copiedAt == shared.stamp() && !exposure.knows(shared) && canHashNow(piece))
    exposure.keep(hashOfMemory(piece), shared);
}

void Value::compareMemory() {
  Record& shared = record();
  Exposure& exposure = *shared.exposure;
  const Tensor& piece = root_->piece().data;
  if (!canHashNow(piece)) return;
  const uint64_t call = replays::openCall();
  const bool known = exposure.knows(shared);
  if (known && (inBackward() || (call != 0 && exposure.hashedIn == call && exposure.givenIn != call))) return;
  Tensor now = hashOfMemory(piece);
  if (known && !now.equal(exposure.hash)) ++shared.writes;
  exposure.keep(std::move(now), shared);
  if (hasOnlyGathers(shared) && holdsBufferAlone()) shared.exposure.reset();
}

void Value::noteFreshGather() {
  Record& shared = record();
  if (shared.exposure && hasOnlyGathers(shared)) {
    shared.exposure->hash.reset();
    if (holdsBufferAlone()) shared.exposure.reset();
  }
  noticeRawWrites();
}

}  // namespace shardwright
