#include "plugin/comm/group.h"

#include <ATen/record_function.h>
#include <c10/core/StreamGuard.h>

#include <numeric>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "plugin/comm/backends/transport.h"
#include "plugin/comm/check.h"
#include "plugin/comm/in_flight.h"
#include "plugin/comm/lockstep.h"
#include "plugin/comm/streams.h"
#include "plugin/comm/traffic.h"
#include "plugin/comm/watch.h"
#include "plugin/layout/error.h"
#include "plugin/layout/picture.h"

namespace shardwright {
namespace {

// A piece that was moved off the mesh's device, by .cpu() say, still has to travel on it.
at::Tensor onWire(const at::Tensor& tensor, const Axis& axis) {
  const at::Device device(axis.device);
  return tensor.device().type() == device.type() || isVirtual(axis) ? tensor : tensor.to(device);
}

// A flat tensor of one element or none counts as contiguous whatever its stride, which view() rejects.
at::Tensor bytesOf(const at::Tensor& tensor) {
  return tensor.as_strided({tensor.numel()}, {1}).view(at::kByte);
}

std::string collectiveText(std::string_view kind, const Axis& axis,
                           std::string_view cause = traffic::currentCause()) {
  return text(kind, axis.name.empty() ? "" : " over ", axis.name, cause.empty() ? "" : " for ", cause);
}

// A collective that has started. NCCL's backend keeps the output alive only as long as its Work.
class Started {
 public:
  Started(WorkPtr work, const c10::intrusive_ptr<c10d::ProcessGroup>& group, const Axis& axis)
      : work_(std::move(work)),
        group_(group),
        transport_(Transport::of(axis)),
        stream_(axis.backend.onStreams ? streams::current(at::Device(axis.device)) : std::nullopt) {}
  Started(const Started&) = delete;
  Started& operator=(const Started&) = delete;

  // After an error the other ranks may never start this one, and a wait on the host would hide the error.
  ~Started() {
    if (!work_ || group_.expired() || (!stream_ && std::uncaught_exceptions() > 0)) return;
    try {
      const c10::OptionalStreamGuard ownerOfBuffers(stream_);
      wait();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the group's next call raises it
    }
  }

  void wait() {
    const WorkPtr work = std::exchange(work_, {});
    const auto group = group_.lock();
    TORCH_CHECK(group, "its process group was destroyed");
    transport_.await(*group, *work);
  }

 private:
  WorkPtr work_;
  c10::weak_intrusive_ptr<c10d::ProcessGroup> group_;
  const Transport& transport_;
  streams::MaybeStream stream_;
};

// A call that is waited for at once stays on the caller's stream, which spares two events between streams.
bool isAsync(const Axis& axis) { return !axis.backend.onStreams || Deferral::isOpen(); }

// Logs a collective in which this rank receives `bytes`. Returns false on a virtual mesh, where the caller
// makes up what arrives.
bool announce(const Axis& axis, std::string_view kind, int64_t bytes) {
  traffic::record(kind, axis.name, bytes);
  if (isVirtual(axis)) {
    TORCH_CHECK(
        traffic::isLogging() || traffic::currentCause() == std::string_view("shardwright::parallelize"),
        "[shardwright] a virtual mesh has no other ranks to run ", collectiveText(kind, axis),
        " with. Use it under sw.explain or sw.traffic, or make a real one with sw.mesh.");
    return false;
  }
  if (check::isOn() && !axis.name.empty()) {
    const std::string fault = check::compare(axis, collectiveText(kind, axis));
    TORCH_CHECK(fault.empty(), fault);
  }
  return true;
}

// Announces it and runs it. `size` is one that all ranks know.
bool communicate(const Axis& axis, std::string_view kind, int64_t bytes, size_t size,
                 c10::function_ref<WorkPtr(c10d::ProcessGroup&)> start) {
  if (!announce(axis, kind, bytes)) return false;
  lockstep::precede(axis, kind, static_cast<int64_t>(size));
  at::RecordFunction profiled(at::RecordScope::USER_SCOPE);
  if (profiled.isActive()) profiled.before("shardwright: " + collectiveText(kind, axis));
  WorkPtr work;
  const auto group = c10d::resolve_process_group(axis.group);
  const char* cause = traffic::currentCause();
  namingFailure(kind, axis, cause, [&] {
    const watch::OwnCalls own;
    work = start(*group);
  });
  if (!work) return true;
  Deferral::then(
      [started = std::make_shared<Started>(std::move(work), group, axis), axis, kind = std::string(kind),
       cause = std::string(cause)] { namingFailure(kind, axis, cause, [&] { started->wait(); }); });
  return true;
}

at::Tensor offWire(const at::Tensor& output, const at::Tensor& input) {
  if (output.device() != input.device()) Deferral::catchUp();
  return output.to(input.device());
}

}  // namespace

void namingFailure(std::string_view kind, const Axis& axis, std::string_view cause,
                   c10::function_ref<void()> step) {
  try {
    step();
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const Refusal&) {
    throw;
  } catch (const std::exception& error) {
    watch::raiseIfDeclared(axis);
    const auto* ours = dynamic_cast<const c10::Error*>(&error);
    const Shape members = membersOf(axis);
    C10_THROW_ERROR(
        DistBackendError,
        text("[shardwright] ", collectiveText(kind, axis, cause), " failed on rank ",
             members[axis.coordinate], ". One of ranks ", ranksText(members),
             " has probably died or taken another path: look at the first error in their logs, or run "
             "with SHARDWRIGHT_CHECK=1. The backend says: ",
             ours != nullptr ? ours->what_without_backtrace() : error.what()));
  }
}

Backend Group::backendOf(const std::string& group, const std::string& device) {
  const at::Device carried(device);
  c10::intrusive_ptr<c10d::ProcessGroup> members;
  try {
    members = c10d::resolve_process_group(group);
  } catch (const c10::Error&) {
    // A virtual mesh has no group, and a program may register one after it has defined the mesh.
    return Backend::named("", carried.is_cpu());
  }
  const auto carries = [&](at::DeviceType type) {
    return std::ranges::count(members->getDeviceTypes(), type, &at::Device::type) > 0;
  };
  Backend backend = Backend::named(
      carries(carried.type()) ? members->getBackend(carried.type())->getBackendName() : "", carried.is_cpu());
  backend.reachesHosts |= carries(at::kCPU);
  return backend;
}

Axis Group::asAxis(const std::string& group, const std::string& device) {
  const auto members = c10d::resolve_process_group(group);
  return {"", members->getSize(), members->getRank(), group, device, backendOf(group, device)};
}

at::Tensor Group::allToAll(const at::Tensor& input, std::vector<int64_t> send, std::vector<int64_t> receive,
                           std::string_view kind) const {
  const at::Tensor source = onWire(input, axis_);
  const at::Tensor output = source.new_empty({std::reduce(receive.begin(), receive.end())});
  for (auto* counts : {&send, &receive})
    for (int64_t& count : *counts) count *= input.element_size();
  at::Tensor from = bytesOf(source), to = bytesOf(output);
  const auto start = [&](c10d::ProcessGroup& group) {
    return Transport::of(axis_).allToAll(group, to, from, receive, send, isAsync(axis_));
  };
  if (!communicate(axis_, kind, to.numel() - receive[axis_.coordinate],
                   kind == "all_reduce" ? from.nbytes() : 0, start))
    output.zero_();
  return offWire(output, input);
}

at::Tensor Group::allGather(const at::Tensor& input, std::string_view kind, const at::Tensor& into) const {
  const at::Tensor source = onWire(input, axis_);
  const bool direct = into.defined() && into.device() == source.device();
  const at::Tensor output = direct ? into : source.new_empty({input.numel() * axis_.size});
  at::Tensor from = bytesOf(source), to = bytesOf(output);
  const auto start = [&](c10d::ProcessGroup& group) {
    return Transport::of(axis_).allGather(group, to, from, isAsync(axis_));
  };
  if (!communicate(axis_, kind, to.numel() - from.numel(), from.nbytes(), start))
    output.view({axis_.size, input.numel()}).copy_(direct ? source.clone() : source);
  return offWire(output, input);
}

std::vector<int64_t> Group::meet(const std::vector<int64_t>& numbers) const {
  announce(axis_, "all_gather", static_cast<int64_t>(numbers.size() * sizeof(int64_t)) * (axis_.size - 1));
  return lockstep::meet(axis_, "all_gather", numbers);
}

at::Tensor Group::broadcast(const at::Tensor& buffer, int root) const {
  const at::Tensor wire = onWire(buffer, axis_);
  at::Tensor bytes = bytesOf(wire);
  communicate(axis_, "broadcast", axis_.coordinate == root ? 0 : bytes.numel(), mixed(buffer.nbytes(), root),
              [&](c10d::ProcessGroup& group) {
                return Transport::of(axis_).broadcast(group, bytes, root, isAsync(axis_));
              });
  return offWire(wire, buffer);
}

bool Group::reduces() const { return Transport::of(axis_).reduces(axis_); }

at::Tensor Group::allReduce(const at::Tensor& buffer) const {
  at::Tensor wire = onWire(buffer, axis_);
  communicate(
      axis_, "all_reduce", 2 * buffer.nbytes() * (axis_.size - 1) / axis_.size, buffer.nbytes(),
      [&](c10d::ProcessGroup& group) { return Transport::of(axis_).allReduce(group, wire, isAsync(axis_)); });
  return offWire(wire, buffer);
}

at::Tensor Group::reduceScatter(const at::Tensor& input) const {
  at::Tensor source = onWire(input, axis_), output = source.new_empty({input.numel() / axis_.size});
  const auto start = [&](c10d::ProcessGroup& group) {
    return Transport::of(axis_).reduceScatter(group, output, source, isAsync(axis_));
  };
  if (!communicate(axis_, "reduce_scatter", output.nbytes() * (axis_.size - 1), output.nbytes(), start))
    output.zero_();
  return offWire(output, input);
}

}  // namespace shardwright
