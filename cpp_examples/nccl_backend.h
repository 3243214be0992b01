// A c10d backend on NCCL's own calls. Not all of PyTorch's wheels have the header of ProcessGroupNCCL.
#pragma once

#include <c10/cuda/CUDAStream.h>
#include <nccl.h>

#include "cpp_examples/store_backend.h"

inline void require(ncclResult_t result) {
  TORCH_CHECK(result == ncclSuccess, "NCCL failed: ", ncclGetErrorString(result), ". ",
              ncclGetLastError(nullptr));
}

inline ncclDataType_t typeOf(const at::Tensor& tensor) {
  static const std::map<at::ScalarType, ncclDataType_t> kTypes{
      {at::kByte, ncclUint8},  {at::kChar, ncclInt8},    {at::kInt, ncclInt32},
      {at::kLong, ncclInt64},  {at::kHalf, ncclHalf},    {at::kBFloat16, ncclBfloat16},
      {at::kFloat, ncclFloat}, {at::kDouble, ncclDouble}};
  const auto found = kTypes.find(tensor.scalar_type());
  TORCH_CHECK(found != kTypes.end(), "NCCL cannot sum ", tensor.scalar_type(), ". Cast the tensor first.");
  return found->second;
}

/// Calls run on the current stream, so there is nothing to wait for. Tensors are flat, and reductions are
/// sums.
class NcclBackend final : public c10d::Backend {
 public:
  NcclBackend(c10d::Store& store, int rank, int size) : Backend(rank, size) {
    ncclUniqueId id{};
    if (rank == 0) {
      require(ncclGetUniqueId(&id));
      store.set("nccl", std::string(id.internal, sizeof id.internal));
    }
    store.get_to_str("nccl").copy(id.internal, sizeof id.internal);
    require(ncclCommInitRank(&ranks_, size, id, rank));
  }

  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  const std::string getBackendName() const override { return "nccl"; }

  Done alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& receive,
                     std::vector<int64_t>& send, const c10d::AllToAllOptions& /*options*/) override {
    const auto outgoing = input.split_with_sizes(send), incoming = output.split_with_sizes(receive);
    require(ncclGroupStart());
    for (int peer = 0; peer < getSize(); ++peer) {
      const at::Tensor &out = outgoing[peer], &in = incoming[peer];
      if (out.numel() > 0)
        require(ncclSend(out.const_data_ptr(), out.nbytes(), ncclUint8, peer, ranks_, stream()));
      if (in.numel() > 0) require(ncclRecv(in.data_ptr(), in.nbytes(), ncclUint8, peer, ranks_, stream()));
    }
    return queued(ncclGroupEnd());
  }

  Done _allgather_base(at::Tensor& output, at::Tensor& input,
                       const c10d::AllgatherOptions& /*options*/) override {
    return queued(ncclAllGather(input.const_data_ptr(), output.data_ptr(), input.nbytes(), ncclUint8, ranks_,
                                stream()));
  }

  Done broadcast(std::vector<at::Tensor>& tensors, const c10d::BroadcastOptions& options) override {
    void* const data = tensors[0].data_ptr();
    return queued(ncclBroadcast(data, data, tensors[0].nbytes(), ncclUint8,
                                static_cast<int>(options.rootRank), ranks_, stream()));
  }

  Done allreduce(std::vector<at::Tensor>& tensors, const c10d::AllreduceOptions& /*options*/) override {
    void* const data = tensors[0].data_ptr();
    return queued(
        ncclAllReduce(data, data, tensors[0].numel(), typeOf(tensors[0]), ncclSum, ranks_, stream()));
  }

  Done _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                            const c10d::ReduceScatterOptions& /*options*/) override {
    return queued(ncclReduceScatter(input.const_data_ptr(), output.data_ptr(), output.numel(), typeOf(input),
                                    ncclSum, ranks_, stream()));
  }

 private:
  static cudaStream_t stream() { return c10::cuda::getCurrentCUDAStream(); }
  static Done queued(ncclResult_t result) {
    require(result);
    return finished();
  }

  // It ends with the process. Destroying it would wait for ranks that have failed.
  ncclComm_t ranks_ = nullptr;
  c10::intrusive_ptr<Options> options_ = c10::make_intrusive<Options>("nccl");
};

/// Selects GPU `number`, modulo the number of those that are visible.
inline at::Device takeGpu(int number) {
  const auto index = static_cast<c10::DeviceIndex>(number % c10::cuda::device_count_ensure_non_zero());
  c10::cuda::set_device(index, true);
  return {at::kCUDA, index};
}
