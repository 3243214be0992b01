// gloo's own exchanges post their messages from a worker, and waking that and then the caller takes a third
// of a small exchange's time. So host tensors go as sends and receives from the caller's thread.
#include <mutex>

#include "plugin/comm/backends/transport.h"

namespace shardwright {
namespace {

// Messages with one tag arrive in order. Pipelines, and most users, take tag 0.
constexpr int kMessageTag = 0x53574D;
// Bytes from each rank. A larger gather may run beside computation, and is better left to the worker.
constexpr int64_t kSmallGather = 4096;

using Works = std::vector<WorkPtr>;

void keepForever(const Works& works) {
  static std::mutex mutex;
  static auto* const kept = new Works;
  const std::lock_guard lock(mutex);
  kept->insert(kept->end(), works.begin(), works.end());
}

struct Messages final : c10d::Work {
  explicit Messages(c10d::ProcessGroup& group)
      : groupTimeout(group.getBackend(at::kCPU)->getBackendOptions()->timeout) {}

  Works pending;
  // Left to themselves, gloo's messages keep the timeout that the group was made with, and miss a later one.
  std::chrono::milliseconds groupTimeout;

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

// Each list has a tensor for every rank.
WorkPtr postMessages(c10d::ProcessGroup& group, at::TensorList incoming, at::TensorList outgoing) {
  c10d::Backend& gloo = *group.getBackend(at::kCPU);
  const int ranks = gloo.getSize(), me = gloo.getRank();
  const auto messages = c10::make_intrusive<Messages>(group);
  for (int step = 1; step < ranks; ++step) {
    const int source = (me + ranks - step) % ranks, target = (me + step) % ranks;
    std::vector in{incoming[source]}, out{outgoing[target]};
    if (in[0].numel() > 0) messages->pending.push_back(gloo.recv(in, source, kMessageTag));
    if (out[0].numel() > 0) messages->pending.push_back(gloo.send(out, target, kMessageTag));
  }
  if (outgoing[me].numel() > 0) incoming[me].copy_(outgoing[me]);
  return messages;
}

struct GlooOnHost final : Transport {
  WorkPtr allToAll(c10d::ProcessGroup& group, at::Tensor& to, at::Tensor& from, std::vector<int64_t>& receive,
                   std::vector<int64_t>& send, bool /*async*/) const override {
    return postMessages(group, to.split_with_sizes(receive), from.split_with_sizes(send));
  }

  WorkPtr allGather(c10d::ProcessGroup& group, at::Tensor& to, at::Tensor& from, bool async) const override {
    if (from.numel() > kSmallGather) return Transport::allGather(group, to, from, async);
    return postMessages(group, to.tensor_split(group.getSize()), std::vector(group.getSize(), from));
  }

  WorkPtr adopt(c10d::ProcessGroup& group, WorkPtr message) const override {
    const auto messages = c10::make_intrusive<Messages>(group);
    messages->pending.push_back(std::move(message));
    return messages;
  }
};

}  // namespace

Backend glooBackend(Backend usual, bool onHost) {
  static const GlooOnHost transport;
  // Its reduce-scatter costs a whole all-reduce, and its all-reduce takes several round trips.
  usual.reduces = false;
  usual.onStreams = false;
  usual.transport = onHost ? &transport : nullptr;
  return usual;
}

}  // namespace shardwright
