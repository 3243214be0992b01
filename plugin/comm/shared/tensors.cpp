#include "plugin/comm/shared/tensors.h"

#include <ATen/ops/zeros.h>

#include "plugin/comm/environment.h"

namespace shardwright::shared {

std::vector<Bytes> cut(Bytes all, const std::vector<int64_t>& lengths) {
  std::vector<Bytes> parts;
  parts.reserve(lengths.size());
  for (const int64_t length : lengths) {
    TORCH_CHECK(length >= 0 && length <= std::ssize(all), "the counts of an exchange exceed its tensor");
    parts.push_back(all.first(length));
    all = all.subspan(length);
  }
  return parts;
}

std::shared_ptr<Channel> join(int rank, int ranks, c10::function_ref<void(const at::Tensor& rows)> gather,
                              std::function<bool()> isWanted) {
  const auto addresses = [&](const Segment::Address& own) {
    const at::Tensor rows = at::zeros({ranks, sizeof own}, at::kByte);
    const std::span all(static_cast<Segment::Address*>(rows.data_ptr()), ranks);
    all[rank] = own;
    gather(rows);
    return std::vector(all.begin(), all.end());
  };
  return Channel::join(rank, ranks, environmentFlag("SHARDWRIGHT_SHARED_MEMORY", true), addresses,
                       std::move(isWanted));
}

void Deadline::operator()(c10::function_ref<void()> nap) {
  const auto now = std::chrono::steady_clock::now();
  const auto timeout = backend_.getBackendOptions()->timeout;
  since_ = since_.value_or(now);
  TORCH_CHECK(now - *since_ < timeout, "timed out after ", timeout.count(), " ms");
  nap();
}

}  // namespace shardwright::shared
