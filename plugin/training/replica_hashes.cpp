#include "plugin/training/replica_hashes.h"
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include <c10/core/Event.h>
#include <c10/util/hash.h>

#include <deque>
#include <map>
#include <mutex>

#include "plugin/comm/agree.h"
#include "plugin/comm/memory.h"
#include "plugin/comm/streams.h"

namespace shardwright {
namespace {

constexpr int kWaitingCalls = 2;

// The sum of the words, each times an odd number of its own, in arithmetic that wraps around.
Tensor hashOnDevice(const Tensor& piece) {
  Tensor words = flat(piece).as_strided({piece.numel()}, {1}).view(at::kByte);
  if (words.numel() % 4 == 0)
    words = (words.storage_offset() % 4 == 0 ? words : words.clone()).view(at::kInt);
  return at::arange(1, 2 * words.numel() + 1, 2, words.options().dtype(at::kLong)).mul_(words).sum();
}

}  // namespace

struct ReplicaHash::Series {
  int calls = 0;
  /// In pinned memory, each with the event of its arrival.
  std::deque<std::pair<Tensor, c10::Event>> hashes;
  int64_t arrived = 0, agreed = 0;
};

ReplicaHash::ReplicaHash(const Tensor& piece, const std::string& kind, bool restart) {
  const streams::MaybeStream stream = streams::current(piece.device());
  if (!stream || piece.key_set().has(c10::DispatchKey::Python)) {
    value_ = checksum(piece);
    return;
  }
  if (streams::isCapturing(piece.device())) return;
  static std::mutex mutex;
  static auto* const all = new std::map<std::string, Series>;
  const std::lock_guard lock(mutex);
  Series& series = (*all)[kind];
  if (restart) series = {};
  if (series.calls < kWaitingCalls) {
    ++series.calls;
    value_ = checksum(piece);
    return;
  }

  series_ = &series;
  late_ = true;
  for (; series.agreed > 0; --series.agreed, --series.arrived, series.hashes.pop_front())
    value_ =
        static_cast<int64_t>(c10::get_hash(value_, *series.hashes.front().first.const_data_ptr<int64_t>()));
  while (series.arrived < std::ssize(series.hashes) && series.hashes[series.arrived].second.query())
    ++series.arrived;
  const Tensor hash =
      at::empty({}, at::TensorOptions(at::kLong).pinned_memory(true)).copy_(hashOnDevice(piece), true);
  series.hashes.emplace_back(hash, c10::Event(stream->device_type())).second.record(*stream);
}

int64_t ReplicaHash::ready() const { return series_ != nullptr ? series_->arrived : 0; }

void ReplicaHash::agreeOn(int64_t count) const {
  if (series_ != nullptr) series_->agreed = count;
}

}  // namespace shardwright
