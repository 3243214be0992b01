// A c10d backend for CPU tensors that passes its messages through the job's store, for ranks that cannot
// share memory. PyTorch's wheels have no gloo headers; with a LibTorch that has them, use
// c10d::ProcessGroupGloo, which is much faster.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

using Done = c10::intrusive_ptr<c10d::Work>;

/// For a call that leaves nothing to wait for.
inline Done finished() {
  struct Finished final : c10d::Work {
    bool wait(std::chrono::milliseconds /*timeout*/) override { return true; }
  };
  return c10::make_intrusive<Finished>();
}

/// Each call has finished when it returns. Tensors are flat.
class StoreBackend final : public c10d::Backend {
 public:
  StoreBackend(c10::intrusive_ptr<c10d::Store> store, int rank, int size, std::chrono::milliseconds timeout)
      : Backend(rank, size),
        messages_(std::move(store)),
        options_(c10::make_intrusive<Options>("store", timeout)) {}

  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  const std::string getBackendName() const override { return "store"; }

  Done alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& receive,
                     std::vector<int64_t>& send, const c10d::AllToAllOptions& /*options*/) override {
    return trade(input.split_with_sizes(send), output.split_with_sizes(receive));
  }

  Done _allgather_base(at::Tensor& output, at::Tensor& input,
                       const c10d::AllgatherOptions& /*options*/) override {
    return trade(std::vector(getSize(), input), output.chunk(getSize()));
  }

  Done allreduce(std::vector<at::Tensor>& tensors, const c10d::AllreduceOptions& /*options*/) override {
    const at::Tensor all = tensors[0].new_empty({getSize(), tensors[0].numel()});
    trade(std::vector(getSize(), tensors[0]), all.unbind());
    tensors[0].copy_(all.sum(0));
    return finished();
  }

 private:
  // The store takes values of up to 8 MiB.
  static constexpr size_t kPacketBytes = size_t{4} << 20;

  Done trade(const std::vector<at::Tensor>& outgoing, const std::vector<at::Tensor>& incoming) {
    const auto key = [&](int from, int to, size_t at) {
      return c10::str(round_, "/", from, "/", to, "/", at);
    };
    for (int peer = 0; peer < getSize(); ++peer) {
      const auto* bytes = static_cast<const uint8_t*>(outgoing[peer].const_data_ptr());
      for (size_t at = 0, size = outgoing[peer].nbytes(); at < size; at += kPacketBytes)
        messages_->set(key(getRank(), peer, at),
                       std::vector(bytes + at, bytes + std::min(size, at + kPacketBytes)));
    }
    for (int peer = 0; peer < getSize(); ++peer) {
      for (size_t at = 0; at < incoming[peer].nbytes(); at += kPacketBytes) {
        const std::vector<uint8_t> packet = messages_->get(key(peer, getRank(), at));
        TORCH_CHECK(packet.size() == std::min(kPacketBytes, incoming[peer].nbytes() - at), "rank ", peer,
                    " sent a message of another size. Save all ranks' files in one job.");
        std::ranges::copy(packet, static_cast<uint8_t*>(incoming[peer].data_ptr()) + at);
        messages_->deleteKey(key(peer, getRank(), at));
      }
    }
    ++round_;
    return finished();
  }

  c10::intrusive_ptr<c10d::Store> messages_;
  c10::intrusive_ptr<Options> options_;
  int64_t round_ = 0;
};
