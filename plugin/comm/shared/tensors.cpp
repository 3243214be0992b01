#include "plugin/comm/shared/tensors.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <unistd.h>

#include "plugin/comm/environment.h"

namespace shardwright::shared {
namespace {

template <class T>
std::vector<T> ofAllMembers(const T& own, int rank, int ranks,
                            c10::function_ref<void(const at::Tensor& rows)> gather) {
  const at::Tensor rows = at::zeros({ranks, sizeof own}, at::kByte);
  const std::span all(static_cast<T*>(rows.data_ptr()), ranks);
  all[rank] = own;
  gather(rows);
  return {all.begin(), all.end()};
}

// Never 0. Each launcher's ranks count as a host, since containers may have one name and yet share nothing.
size_t hostNumber() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  const char* const launcher = std::getenv("GROUP_RANK");
  return std::hash<std::string>()(std::string(name.data()) + " " + (launcher != nullptr ? launcher : "")) | 1;
}

// Unless the hosts have equal runs of several ranks, all try to share one segment.
int ranksOnEachHost(const std::vector<size_t>& hosts) {
  const auto ranks = static_cast<int>(hosts.size());
  const auto each = static_cast<int>(std::ranges::count(hosts, hosts[0]));
  for (int q = 0; q < ranks; ++q)
    if (hosts[q] != hosts[q - q % each]) return ranks;
  return each > 1 && ranks % each == 0 ? each : ranks;
}

std::vector<int64_t> lengthsOf(const std::vector<Bytes>& parts) {
  std::vector<int64_t> lengths(parts.size());
  std::ranges::transform(parts, lengths.begin(), std::ranges::ssize);
  return lengths;
}

// The backend gets memory of its own, which it may go on using after a failure.
void exchangeCopies(const AllToAll& allToAll, const std::vector<Bytes>& incoming,
                    const std::vector<Bytes>& outgoing) {
  std::vector<int64_t> receive = lengthsOf(incoming), send = lengthsOf(outgoing);
  at::Tensor to = at::empty({c10::sum_integers(receive)}, at::kByte);
  at::Tensor from = at::empty({c10::sum_integers(send)}, at::kByte);
  const std::vector<Bytes> arriving = cut(memoryOf(to), receive), leaving = cut(memoryOf(from), send);
  for (size_t q = 0; q < outgoing.size(); ++q) std::ranges::copy(outgoing[q], leaving[q].begin());
  allToAll(to, from, receive, send);
  for (size_t q = 0; q < incoming.size(); ++q) std::ranges::copy(arriving[q], incoming[q].begin());
}

}  // namespace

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
                              AllToAll allToAll, std::function<bool()> isWanted) {
  const size_t own = environmentFlag("SHARDWRIGHT_SHARED_MEMORY", true) ? hostNumber() : 0;
  const std::vector<size_t> hosts = ofAllMembers(own, rank, ranks, gather);
  if (std::ranges::count(hosts, 0) > 0) return nullptr;
  return Channel::join(
      {rank, ranks, ranksOnEachHost(hosts), std::bind_front(exchangeCopies, std::move(allToAll))},
      [&](const Segment::Address& address) { return ofAllMembers(address, rank, ranks, gather); },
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
