#include "plugin/comm/messages.h"

#include <mutex>

namespace shardwright {
namespace {

// Messages with one tag arrive in order. Pipelines, and most users, take tag 0.
constexpr int kMessageTag = 0x53574D;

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

}  // namespace

c10::intrusive_ptr<c10d::Work> postMessages(c10d::ProcessGroup& group, at::TensorList incoming,
                                            at::TensorList outgoing) {
  c10d::Backend& gloo = *group.getBackend(at::kCPU);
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

}  // namespace shardwright
