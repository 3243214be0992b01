#include "plugin/comm/shared/c10d_backend.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/library.h>

#include "plugin/comm/shared/add_up.h"
#include "plugin/comm/shared/tensors.h"

// Later releases rename these calls but keep the old names, which every supported release has.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

namespace shardwright {
namespace shared {
namespace {

using Done = c10::intrusive_ptr<c10d::Work>;
using Tensors = std::vector<at::Tensor>;
using Inner = c10::intrusive_ptr<c10d::Backend>;

// All ranks must choose the same way, so the choice never rests on strides.
bool isDense(const at::Tensor& tensor) { return tensor.layout() == at::kStrided && !tensor.is_quantized(); }

bool isSum(const at::Tensor& tensor, const c10d::ReduceOp& op) {
  const bool averages = op == c10d::ReduceOp::AVG && tensor.is_floating_point();
  return isDense(tensor) && canAddUp(tensor.scalar_type()) && (op == c10d::ReduceOp::SUM || averages);
}

struct Finished final : c10d::Work {
  explicit Finished(Tensors tensors) : results(std::move(tensors)) { finish(); }
  Tensors result() override { return results; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(results);
    return future;
  }

  Tensors results;
};

// Hands every call to another backend.
class Forwarding : public c10d::Backend {
 public:
  explicit Forwarding(const Inner& inner) : Backend(inner->getRank(), inner->getSize()), inner_(inner) {}

  const std::string getBackendName() const override { return inner_->getBackendName(); }
  c10::intrusive_ptr<Options> getBackendOptions() override { return inner_->getBackendOptions(); }
  void setTimeout(std::chrono::milliseconds timeout) override { inner_->setTimeout(timeout); }
  uint64_t getSequenceNumberForGroup() override { return inner_->getSequenceNumberForGroup(); }

  Done allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    return inner_->allreduce_coalesced(tensors, options);
  }
  Done reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return inner_->reduce(tensors, options);
  }
  Done allgather(std::vector<Tensors>& to, Tensors& from, const c10d::AllgatherOptions& options) override {
    return inner_->allgather(to, from, options);
  }
  Done allgather_coalesced(std::vector<Tensors>& to, Tensors& from,
                           const c10d::AllgatherOptions& options) override {
    return inner_->allgather_coalesced(to, from, options);
  }
  Done allgather_into_tensor_coalesced(Tensors& to, Tensors& from,
                                       const c10d::AllgatherOptions& options) override {
    return inner_->allgather_into_tensor_coalesced(to, from, options);
  }
  Done gather(std::vector<Tensors>& to, Tensors& from, const c10d::GatherOptions& options) override {
    return inner_->gather(to, from, options);
  }
  Done scatter(Tensors& to, std::vector<Tensors>& from, const c10d::ScatterOptions& options) override {
    return inner_->scatter(to, from, options);
  }
  Done reduce_scatter(Tensors& to, std::vector<Tensors>& from,
                      const c10d::ReduceScatterOptions& options) override {
    return inner_->reduce_scatter(to, from, options);
  }
  Done reduce_scatter_tensor_coalesced(Tensors& to, Tensors& from,
                                       const c10d::ReduceScatterOptions& options) override {
    return inner_->reduce_scatter_tensor_coalesced(to, from, options);
  }
  Done alltoall(Tensors& to, Tensors& from, const c10d::AllToAllOptions& options) override {
    return inner_->alltoall(to, from, options);
  }
  Done send(Tensors& tensors, int peer, int tag) override { return inner_->send(tensors, peer, tag); }
  Done recv(Tensors& tensors, int peer, int tag) override { return inner_->recv(tensors, peer, tag); }
  Done recvAnysource(Tensors& tensors, int tag) override { return inner_->recvAnysource(tensors, tag); }
  Done barrier(const c10d::BarrierOptions& options) override { return inner_->barrier(options); }
  void monitoredBarrier(const c10d::BarrierOptions& options, bool waitForAll) override {
    inner_->monitoredBarrier(options, waitForAll);
  }

 protected:
  c10d::Backend& inner() const { return *inner_; }

 private:
  Inner inner_;
};

class Sharing final : public Forwarding {
 public:
  explicit Sharing(const Inner& backend) : Forwarding(backend) {
    const auto gather = [&](const at::Tensor& rows) {
      at::Tensor all = rows.view(-1), own = rows[getRank()].clone();
      inner()._allgather_base(all, own, {})->wait();
    };
    const auto allToAll = [this](auto&... arguments) { inner().alltoall_base(arguments..., {})->wait(); };
    channel_ = join(getRank(), getSize(), gather, allToAll,
                    [alive = std::weak_ptr(alive_)] { return !alive.expired(); });
  }

  void abort() override {
    alive_.reset();
    inner().abort();
  }
  void shutdown() override {
    alive_.reset();
    inner().shutdown();
  }

  Done allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    if (!takes(options) || tensors.size() != 1 || !isSum(tensors[0], options.reduceOp))
      return inner().allreduce(tensors, options);
    return run(tensors[0], tensors[0], options.reduceOp, [&](Collectives& group, Bytes to, Bytes /*from*/) {
      group.allReduce(to, tensors[0].scalar_type());
    });
  }

  Done broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    if (!takes(options) || tensors.size() != 1 || !isDense(tensors[0]))
      return inner().broadcast(tensors, options);
    TORCH_CHECK(options.rootRank >= 0 && options.rootRank < getSize(), "the root is no member of the group");
    return run(tensors[0], tensors[0], c10d::ReduceOp::SUM,
               [&](Collectives& group, Bytes to, Bytes /*from*/) {
                 group.broadcast(to, static_cast<int>(options.rootRank));
               });
  }

  Done _allgather_base(at::Tensor& output, at::Tensor& input,
                       const c10d::AllgatherOptions& options) override {
    if (!takes(options)) return inner()._allgather_base(output, input, options);
    requireParts(output, input);
    return run(output, input, c10d::ReduceOp::SUM,
               [](Collectives& group, Bytes to, Bytes from) { group.allGather(to, from); });
  }

  Done _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                            const c10d::ReduceScatterOptions& options) override {
    if (!takes(options) || !isSum(input, options.reduceOp))
      return inner()._reduce_scatter_base(output, input, options);
    requireParts(input, output);
    return run(output, input, options.reduceOp, [&](Collectives& group, Bytes to, Bytes from) {
      group.reduceScatter(to, from, input.scalar_type());
    });
  }

  Done alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& receive,
                     std::vector<int64_t>& send, const c10d::AllToAllOptions& options) override {
    if (!takes(options)) return inner().alltoall_base(output, input, receive, send, options);
    const std::vector<int64_t> incoming = bytesByRank(output, receive), outgoing = bytesByRank(input, send);
    return run(output, input, c10d::ReduceOp::SUM, [&](Collectives& group, Bytes to, Bytes from) {
      group.allToAll(cut(to, incoming), cut(from, outgoing));
    });
  }

 private:
  // A call that may overlap does not wait here for the network.
  template <class CallOptions>
  bool takes(const CallOptions& options) const {
    return channel_ && !(options.asyncOp && channel_->spansHosts());
  }

  void requireParts(const at::Tensor& whole, const at::Tensor& part) const {
    TORCH_CHECK(whole.dtype() == part.dtype() && whole.numel() == part.numel() * getSize(),
                "one tensor must have ", getSize(), " times the other's elements, and its dtype");
  }

  // No counts stand for equal ones.
  std::vector<int64_t> bytesByRank(const at::Tensor& tensor, std::vector<int64_t> rows) const {
    if (rows.empty()) rows.assign(getSize(), tensor.size(0) / getSize());
    TORCH_CHECK(std::ssize(rows) == getSize() && c10::sum_integers(rows) == tensor.size(0) &&
                    std::ranges::min(rows) >= 0,
                "the split sizes ", rows, " do not divide ", tensor.size(0), " rows among ", getSize(),
                " ranks");
    for (int64_t& count : rows)
      count *= count > 0 ? static_cast<int64_t>(tensor.nbytes()) / tensor.size(0) : 0;
    return rows;
  }

  Done run(const at::Tensor& output, const at::Tensor& input, const c10d::ReduceOp& op,
           c10::function_ref<void(Collectives&, Bytes, Bytes)> steps) {
    const at::AutoDispatchBelowADInplaceOrView belowAutograd;
    const auto plain = [](const at::Tensor& tensor) {
      return tensor.resolve_conj().resolve_neg().contiguous();
    };
    const at::Tensor to = plain(output), from = input.is_same(output) ? to : plain(input);
    channel_->run([&](Collectives& group) { steps(group, memoryOf(to), memoryOf(from)); }, Deadline(*this));
    if (op == c10d::ReduceOp::AVG) to.div_(getSize());
    if (!to.is_same(output)) output.copy_(to);
    return c10::make_intrusive<Finished>(Tensors{output});
  }

  std::shared_ptr<bool> alive_ = std::make_shared<bool>();
  std::shared_ptr<Channel> channel_;
};

}  // namespace
}  // namespace shared

void useSharedMemory(c10d::ProcessGroup& group, const c10::intrusive_ptr<c10d::Backend>& backend) {
  group.setBackend(at::kCPU, c10d::ProcessGroup::CUSTOM, c10::make_intrusive<shared::Sharing>(backend));
  group.setDefaultBackend(c10d::ProcessGroup::CUSTOM);
}

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.def("use_shared_memory(__torch__.torch.classes.c10d.ProcessGroup group) -> ()",
        [](const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
          useSharedMemory(*group, group->getBackend(at::kCPU));
        });
}

}  // namespace shardwright
