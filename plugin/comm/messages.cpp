#include "plugin/comm/messages.h"

#include <mutex>

// Later releases rename these calls but keep the old names, which every supported release has.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

namespace shardwright {
namespace {

// Messages with one tag arrive in order. Pipelines, and most users, take tag 0.
constexpr int kMessageTag = 0x53574D;
// Bytes from each rank. A larger gather may run beside computation, and is better left to the worker.
constexpr int64_t kSmallGather = 4096;

using Works = std::vector<c10::intrusive_ptr<c10d::Work>>;

void keepForever(const Works& works) {
  static std::mutex mutex;
  static auto* const kept = new Works;
  const std::lock_guard lock(mutex);
  kept->insert(kept->end(), works.begin(), works.end());
}

struct Messages final : c10d::Work {
  Works pending;
  // Left to themselves, gloo's messages keep the timeout that the group was made with, and miss a later one.
  std::chrono::milliseconds groupTimeout{};

  bool wait(std::chrono::milliseconds timeout) override {
    const auto works = std::exchange(pending, {});
    for (const auto& work : works) work->wait(timeout == kNoTimeout ? groupTimeout : timeout);
    return true;
  }

  // After an error elsewhere nobody waits, and gloo would stall on a message whose buffer has gone.
  ~Messages() override {
    if (!pending.empty()) keepForever(pending);
  }
};

c10::intrusive_ptr<c10d::Backend> glooFor(c10d::ProcessGroup& group, const at::Tensor& tensor) {
  auto backend = tensor.is_cpu() ? group.getBackend(at::kCPU) : nullptr;
  return backend && backend->getBackendName() == "gloo" ? backend : nullptr;
}

// Each list has a tensor for every rank.
c10::intrusive_ptr<c10d::Work> post(c10d::Backend& gloo, at::TensorList incoming, at::TensorList outgoing) {
  const int ranks = gloo.getSize(), me = gloo.getRank();
  const auto messages = c10::make_intrusive<Messages>();
  messages->groupTimeout = gloo.getBackendOptions()->timeout;
  for (int step = 1; step < ranks; ++step) {
    const int source = (me + ranks - step) % ranks, target = (me + step) % ranks;
    std::vector in{incoming[source]}, out{outgoing[target]};
    if (in[0].numel() > 0) messages->pending.push_back(gloo.recv(in, source, kMessageTag));
    if (out[0].numel() > 0) messages->pending.push_back(gloo.send(out, target, kMessageTag));
  }
  if (outgoing[me].numel() > 0) incoming[me].copy_(outgoing[me]);
  return messages;
}

}  // namespace

c10::intrusive_ptr<c10d::Work> startAllToAll(c10d::ProcessGroup& group, at::Tensor& to, at::Tensor& from,
                                             std::vector<int64_t>& receive, std::vector<int64_t>& send) {
  const auto gloo = glooFor(group, to);
  if (!gloo) return group.alltoall_base(to, from, receive, send);
  return post(*gloo, to.split_with_sizes(receive), from.split_with_sizes(send));
}

c10::intrusive_ptr<c10d::Work> startAllGather(c10d::ProcessGroup& group, at::Tensor& to, at::Tensor& from) {
  const auto gloo = glooFor(group, to);
  if (!gloo || from.numel() > kSmallGather) return group._allgather_base(to, from);
  const int ranks = group.getSize();
  return post(*gloo, to.tensor_split(ranks), std::vector(ranks, from));
}

}  // namespace shardwright
