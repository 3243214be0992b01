// gloo's own exchanges post their messages from a worker, and waking that and then the caller takes a third
// of a small exchange's time. So host tensors go as sends and receives from the caller's thread.
#include "plugin/comm/backends/transport.h"
#include "plugin/comm/watch.h"

namespace shardwright {
namespace {

// Messages with one tag arrive in order. Pipelines, and most users, take tag 0.
constexpr int kMessageTag = 0x53574D, kMeetingTag = kMessageTag + 1;
// Bytes from each rank. A larger gather may run beside computation, and is better left to the worker.
constexpr int64_t kSmallGather = 4096;
// How often a wait for the worker looks for a verdict.
constexpr std::chrono::milliseconds kLook(250);

struct Messages final : c10d::Work {
  explicit Messages(c10d::ProcessGroup& members)
      : group(members), groupTimeout(members.getBackend(at::kCPU)->getBackendOptions()->timeout) {}

  std::vector<WorkPtr> pending;
  const c10d::ProcessGroup& group;
  // Left to themselves, gloo's messages keep the timeout that the group was made with, and miss a later one.
  std::chrono::milliseconds groupTimeout;

  bool wait(std::chrono::milliseconds timeout) override {
    for (const auto& work : pending) {
      // A verdict on other groups interrupts this wait too.
      for (bool arrived = false; !arrived;) {
        const watch::Waiting waiting(group, work.get());
        arrived = work->wait(timeout == kNoTimeout ? groupTimeout : timeout);
      }
    }
    pending.clear();
    return true;
  }

  // After an error elsewhere nobody waits, and gloo would stall on a message whose buffer has gone.
  ~Messages() override {
    if (!pending.empty()) keepForever(pending);
  }
};

// Each list has a tensor for every rank.
WorkPtr postMessages(c10d::ProcessGroup& group, at::TensorList incoming, at::TensorList outgoing,
                     int tag = kMessageTag) {
  c10d::Backend& gloo = *group.getBackend(at::kCPU);
  const int ranks = gloo.getSize(), me = gloo.getRank();
  const auto messages = c10::make_intrusive<Messages>(group);
  for (int step = 1; step < ranks; ++step) {
    const int source = (me + ranks - step) % ranks, target = (me + step) % ranks;
    std::vector in{incoming[source]}, out{outgoing[target]};
    if (in[0].numel() > 0) messages->pending.push_back(gloo.recv(in, source, tag));
    if (out[0].numel() > 0) messages->pending.push_back(gloo.send(out, target, tag));
  }
  if (outgoing[me].numel() > 0) incoming[me].copy_(outgoing[me]);
  return messages;
}

struct Gloo : Transport {
  void await(const c10d::ProcessGroup& group, c10d::Work& work) const override {
    if (dynamic_cast<Messages*>(&work) != nullptr) return static_cast<void>(work.wait());
    // The worker cannot be interrupted, but it can be left behind.
    for (const watch::Waiting waiting(group); !work.isCompleted(); waiting.raiseIfParted()) {
      try {
        return static_cast<void>(work.wait(kLook));
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a real failure is raised below
      }
    }
    work.wait();
  }
};

struct GlooOnHost final : Gloo {
  // gloo takes a message that is shorter than its buffer.
  void meet(c10d::ProcessGroup& group, const at::Tensor& rows, int64_t bytes) const override {
    std::vector<at::Tensor> incoming = rows.unbind();
    const at::Tensor mine = incoming[group.getRank()] = incoming[group.getRank()].narrow(0, 0, bytes);
    postMessages(group, incoming, std::vector(incoming.size(), mine), kMeetingTag)->wait();
  }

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
  static const GlooOnHost withMessages;
  static const Gloo withWorker;
  static const Transport* const sharing = throughSharedMemory(withMessages).release();
  // Its reduce-scatter costs a whole all-reduce, and its all-reduce takes several round trips.
  usual.reduces = false;
  usual.onStreams = false;
  usual.transport = onHost ? sharing : &withWorker;
  return usual;
}

}  // namespace shardwright
