// Host tensors of ranks that can share memory. A group finds out whether they can at its first meeting, which
// comes before its first collective.
#include <map>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "plugin/comm/backends/transport.h"
#include "plugin/comm/in_flight.h"
#include "plugin/comm/shared/tensors.h"
#include "plugin/comm/watch.h"

namespace shardwright {
namespace {

using ChannelPtr = std::shared_ptr<shared::Channel>;
using shared::memoryOf;
using WeakGroup = c10::weak_intrusive_ptr<c10d::ProcessGroup>;

// A wait ends at the group's timeout, or with a verdict of watch.h.
auto sleeperFor(c10d::ProcessGroup& group) {
  return [&group,
          deadline = shared::Deadline(*group.getBackend(at::kCPU))](c10::function_ref<void()> nap) mutable {
    const watch::Waiting waiting(group);
    deadline(nap);
  };
}

struct SharedCall final : c10d::Work {
  SharedCall(c10d::ProcessGroup& members, ChannelPtr own, uint64_t call, std::vector<at::Tensor> used)
      : group(members), channel(std::move(own)), number(call), tensors(std::move(used)) {}
  ~SharedCall() override {
    if (!channel->isDone(number)) keepForever({}, tensors);
  }

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    channel->finish(number, sleeperFor(group));
    return true;
  }

  c10d::ProcessGroup& group;
  ChannelPtr channel;
  uint64_t number;
  std::vector<at::Tensor> tensors;
};

class SharedMemory final : public Transport {
 public:
  explicit SharedMemory(const Transport& fallback) : fallback_(fallback) {}

  WorkPtr allToAll(c10d::ProcessGroup& group, at::Tensor& to, at::Tensor& from, std::vector<int64_t>& receive,
                   std::vector<int64_t>& send, bool async) const override {
    const ChannelPtr channel = channelOf(group).value_or(nullptr);
    if (!channel) return fallback_.allToAll(group, to, from, receive, send, async);
    return call(group, channel, {to, from},
                [in = shared::cut(memoryOf(to), receive), out = shared::cut(memoryOf(from), send)](
                    shared::Collectives& ranks) { ranks.allToAll(in, out); });
  }

  WorkPtr allGather(c10d::ProcessGroup& group, at::Tensor& to, at::Tensor& from, bool async) const override {
    const ChannelPtr channel = channelOf(group).value_or(nullptr);
    if (!channel) return fallback_.allGather(group, to, from, async);
    TORCH_CHECK(to.nbytes() == from.nbytes() * group.getSize(), "a gather's result has the wrong size");
    return call(
        group, channel, {to, from},
        [in = memoryOf(to), out = memoryOf(from)](shared::Collectives& ranks) { ranks.allGather(in, out); });
  }

  WorkPtr broadcast(c10d::ProcessGroup& group, at::Tensor& buffer, int root, bool async) const override {
    const ChannelPtr channel = channelOf(group).value_or(nullptr);
    if (!channel) return fallback_.broadcast(group, buffer, root, async);
    return call(group, channel, {buffer},
                [data = memoryOf(buffer), root](shared::Collectives& ranks) { ranks.broadcast(data, root); });
  }

  WorkPtr allReduce(c10d::ProcessGroup& group, at::Tensor& buffer, bool async) const override {
    const ChannelPtr channel = channelOf(group).value_or(nullptr);
    if (!channel) return fallback_.allReduce(group, buffer, async);
    return call(group, channel, {buffer},
                [data = memoryOf(buffer), dtype = buffer.scalar_type()](shared::Collectives& ranks) {
                  ranks.allReduce(data, dtype);
                });
  }

  WorkPtr reduceScatter(c10d::ProcessGroup& group, at::Tensor& to, at::Tensor& from,
                        bool async) const override {
    const ChannelPtr channel = channelOf(group).value_or(nullptr);
    if (!channel) return fallback_.reduceScatter(group, to, from, async);
    return call(group, channel, {to, from},
                [in = memoryOf(to), out = memoryOf(from), dtype = to.scalar_type()](
                    shared::Collectives& ranks) { ranks.reduceScatter(in, out, dtype); });
  }

  bool reduces(const Axis& axis) const override {
    return !isVirtual(axis) && channelOf(*c10d::resolve_process_group(axis.group)).value_or(nullptr);
  }

  void meet(c10d::ProcessGroup& group, const at::Tensor& rows, int64_t bytes) const override {
    const std::optional<ChannelPtr> known = channelOf(group);
    const ChannelPtr channel = known ? *known : join(group);
    if (!channel || channel->spansHosts()) return fallback_.meet(group, rows, bytes);
    channel->meet(memoryOf(rows), bytes, sleeperFor(group));
  }

  void await(const c10d::ProcessGroup& group, c10d::Work& work) const override {
    dynamic_cast<SharedCall*>(&work) != nullptr ? static_cast<void>(work.wait())
                                                : fallback_.await(group, work);
  }

  WorkPtr adopt(c10d::ProcessGroup& group, WorkPtr message) const override {
    return fallback_.adopt(group, std::move(message));
  }

 private:
  static WorkPtr call(c10d::ProcessGroup& group, const ChannelPtr& channel, at::TensorList tensors,
                      shared::Channel::Call steps) {
    if (!Deferral::isOpen()) {
      channel->run(std::move(steps), sleeperFor(group));
      return {};
    }
    const uint64_t number = channel->start(std::move(steps), tensors[0].nbytes());
    return c10::make_intrusive<SharedCall>(group, channel, number, tensors.vec());
  }

  // Nothing before the first meeting, and null if the ranks share no memory.
  std::optional<ChannelPtr> channelOf(const c10d::ProcessGroup& group) const {
    const std::lock_guard lock(mutex_);
    const auto found = channels_.find(&group);
    return found != channels_.end() ? std::optional(found->second.second) : std::nullopt;
  }

  ChannelPtr join(c10d::ProcessGroup& group) const {
    const auto gather = [&](const at::Tensor& rows) { fallback_.meet(group, rows, rows.size(1)); };
    const WeakGroup weak(c10::intrusive_ptr<c10d::ProcessGroup>::reclaim_copy(&group));
    const auto allToAll = [this, weak](auto&... arguments) {
      const auto members = weak.lock();
      TORCH_CHECK(members, "its process group was destroyed");
      fallback_.await(*members, *fallback_.allToAll(*members, arguments..., true));
    };
    ChannelPtr channel =
        shared::join(group.getRank(), group.getSize(), gather, allToAll, [weak] { return !weak.expired(); });
    const std::lock_guard lock(mutex_);
    std::erase_if(channels_, [](const auto& entry) { return entry.second.first.expired(); });
    channels_.try_emplace(&group, weak, channel);
    return channel;
  }

  const Transport& fallback_;
  mutable std::mutex mutex_;
  // The weak pointer keeps the group's address from being used again.
  mutable std::map<const c10d::ProcessGroup*, std::pair<WeakGroup, ChannelPtr>> channels_;
};

}  // namespace

std::unique_ptr<Transport> throughSharedMemory(const Transport& fallback) {
  return std::make_unique<SharedMemory>(fallback);
}

}  // namespace shardwright
