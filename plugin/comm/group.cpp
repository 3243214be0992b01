#include "plugin/comm/group.h"

#include <numeric>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "plugin/comm/in_flight.h"
#include "plugin/comm/traffic.h"

// Later releases rename these calls but keep the old names, which every supported release has.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

namespace shardwright {
namespace {

c10::intrusive_ptr<c10d::ProcessGroup> processGroup(const Axis& axis) {
  return c10d::resolve_process_group(axis.group);
}

// A piece that was moved off the mesh's device, by .cpu() say, still has to travel on it.
at::Tensor onWire(const at::Tensor& tensor, const Axis& axis) {
  const at::Device device(axis.device);
  return tensor.device().type() == device.type() ? tensor : tensor.to(device);
}

// A flat tensor of one element or none counts as contiguous whatever its stride, which view() rejects.
at::Tensor bytesOf(const at::Tensor& tensor) {
  return tensor.as_strided({tensor.numel()}, {1}).view(at::kByte);
}

// c10d keeps the buffers alive until the wait, and the wait orders the current stream after NCCL's.
void finish(const c10::intrusive_ptr<c10d::Work>& work) {
  if (work && !InFlight::adopts(work)) work->wait();
}

}  // namespace

bool Group::canSum(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kDouble || dtype == at::kLong || dtype == at::kInt ||
         dtype == at::kHalf || dtype == at::kBFloat16;
}

at::Tensor Group::allToAll(const at::Tensor& input, std::vector<int64_t> send, std::vector<int64_t> receive,
                           std::string_view kind) const {
  const at::Tensor source = onWire(input, axis_);
  const at::Tensor output = source.new_empty({std::reduce(receive.begin(), receive.end())});
  for (auto* counts : {&send, &receive})
    for (int64_t& count : *counts) count *= input.element_size();
  at::Tensor from = bytesOf(source), to = bytesOf(output);
  traffic::record(kind, axis_.name, to.numel() - receive[axis_.coordinate]);
  finish(processGroup(axis_)->alltoall_base(to, from, receive, send));
  return output.to(input.device());
}

at::Tensor Group::allGather(const at::Tensor& input, std::string_view kind) const {
  const at::Tensor source = onWire(input, axis_);
  const at::Tensor output = source.new_empty({input.numel() * axis_.size});
  at::Tensor from = bytesOf(source), to = bytesOf(output);
  traffic::record(kind, axis_.name, to.numel() - from.numel());
  finish(processGroup(axis_)->_allgather_base(to, from));
  return output.to(input.device());
}

at::Tensor Group::broadcast(const at::Tensor& buffer) const {
  const at::Tensor wire = onWire(buffer, axis_);
  std::vector<at::Tensor> tensors{bytesOf(wire)};
  traffic::record("broadcast", axis_.name, axis_.coordinate == 0 ? 0 : tensors[0].numel());
  finish(processGroup(axis_)->broadcast(tensors));
  return wire.to(buffer.device());
}

at::Tensor Group::allReduce(const at::Tensor& buffer) const {
  std::vector<at::Tensor> tensors{onWire(buffer, axis_)};
  traffic::record("all_reduce", axis_.name, 2 * buffer.nbytes() * (axis_.size - 1) / axis_.size);
  finish(processGroup(axis_)->allreduce(tensors));
  return tensors[0].to(buffer.device());
}

at::Tensor Group::reduceScatter(const at::Tensor& input) const {
  at::Tensor source = onWire(input, axis_), output = source.new_empty({input.numel() / axis_.size});
  traffic::record("reduce_scatter", axis_.name, output.nbytes() * (axis_.size - 1));
  finish(processGroup(axis_)->_reduce_scatter_base(output, source));
  return output.to(input.device());
}

}  // namespace shardwright
