#include "plugin/comm/backends/transport.h"

#include <mutex>

// Later releases rename these calls but keep the old names, which every supported release has.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

namespace shardwright {

Backend Backend::named(std::string_view name, bool onHost) {
  // Most of a copy's cost on the host is for touching fresh pages.
  constexpr Backend kOnHost{.sharesCores = true, .reachesHosts = true, .aloneBytes = 1 << 20};
  constexpr Backend kLikeNccl{.reduces = true, .bundles = true, .onStreams = true};
  const Backend usual = onHost ? kOnHost : kLikeNccl;
  return name == "gloo" ? glooBackend(usual, onHost) : usual;
}

const Transport& Transport::of(const Axis& axis) {
  static const Transport usual;
  return axis.backend.transport != nullptr ? *axis.backend.transport : usual;
}

WorkPtr Transport::allToAll(c10d::ProcessGroup& group, at::Tensor& to, at::Tensor& from,
                            std::vector<int64_t>& receive, std::vector<int64_t>& send, bool async) const {
  c10d::AllToAllOptions options;
  options.asyncOp = async;
  return group.alltoall_base(to, from, receive, send, options);
}

WorkPtr Transport::allGather(c10d::ProcessGroup& group, at::Tensor& to, at::Tensor& from, bool async) const {
  c10d::AllgatherOptions options;
  options.asyncOp = async;
  return group._allgather_base(to, from, options);
}

WorkPtr Transport::broadcast(c10d::ProcessGroup& group, at::Tensor& buffer, int root, bool async) const {
  c10d::BroadcastOptions options;
  options.asyncOp = async;
  options.rootRank = root;
  std::vector tensors{buffer};
  return group.broadcast(tensors, options);
}

WorkPtr Transport::allReduce(c10d::ProcessGroup& group, at::Tensor& buffer, bool async) const {
  c10d::AllreduceOptions options;
  options.asyncOp = async;
  std::vector tensors{buffer};
  return group.allreduce(tensors, options);
}

WorkPtr Transport::reduceScatter(c10d::ProcessGroup& group, at::Tensor& to, at::Tensor& from,
                                 bool async) const {
  c10d::ReduceScatterOptions options;
  options.asyncOp = async;
  return group._reduce_scatter_base(to, from, options);
}

void keepForever(const std::vector<WorkPtr>& works, const std::vector<at::Tensor>& tensors) {
  static std::mutex mutex;
  static auto* const kept = new std::vector<std::pair<std::vector<WorkPtr>, std::vector<at::Tensor>>>;
  const std::lock_guard lock(mutex);
  kept->emplace_back(works, tensors);
}

void Transport::meet(c10d::ProcessGroup& group, const at::Tensor& rows, int64_t /*bytes*/) const {
  at::Tensor to = rows.view(-1), from = rows[group.getRank()].clone();
  await(group, *allGather(group, to, from, true));
}

}  // namespace shardwright
