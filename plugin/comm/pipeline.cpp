// What the stages of a pipeline send each other. torch.distributed.pipelining decides when, and which
// messages are posted together, and posts them to a process group that stands for the pipeline's axis.
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "plugin/comm/agree.h"
#include "plugin/comm/backends/transport.h"
#include "plugin/comm/group.h"
#include "plugin/comm/memory.h"
#include "plugin/comm/traffic.h"
#include "plugin/comm/watch.h"
#include "plugin/operators.h"

namespace shardwright {
namespace {

constexpr const char* kPipelineCause = "pipeline";

void namingLostMessage(const Axis& axis, c10::function_ref<void()> step) {
  namingFailure("a message of the pipeline", axis, "", step);
}

class StageMessages final : public c10d::Work {
 public:
  StageMessages(WorkPtr posted, const Axis& axis) : posted_(std::move(posted)), axis_(axis) {}

  bool wait(std::chrono::milliseconds timeout) override {
    namingLostMessage(axis_, [&] { posted_->wait(timeout); });
    return true;
  }

 private:
  WorkPtr posted_;
  const Axis& axis_;
};

class StageLink final : public c10d::ProcessGroup {
 public:
  explicit StageLink(const Axis& axis)
      : ProcessGroup(axis.coordinate, axis.size),
        axis_(axis),
        group_(c10d::resolve_process_group(axis.group)) {
    // Callers ask the backend whether it posts messages together. setBackend binds it to this group's device.
    const at::DeviceType device = at::Device(axis.device).type();
    const auto backend = group_->getBackend(device);
    setBoundDeviceId(backend->getBoundDeviceId());
    setBackend(device, CUSTOM, backend);
  }

  WorkPtr send(std::vector<Tensor>& tensors, int peer, int tag) override {
    return post("send", peer, 0, [&] { return group_->send(tensors, peer, tag); });
  }

  WorkPtr recv(std::vector<Tensor>& tensors, int peer, int tag) override {
    return post("recv", peer, tensors.at(0).nbytes(), [&] { return group_->recv(tensors, peer, tag); });
  }

  WorkPtr endCoalescing(at::DeviceType device) override {
    return named([&] { return group_->endCoalescing(device); });
  }

 private:
  WorkPtr post(std::string_view kind, int peer, size_t bytes, c10::function_ref<WorkPtr()> start) {
    const traffic::Cause cause(kPipelineCause);
    traffic::record(kind, axis_.name, static_cast<int64_t>(bytes));
    watch::noteMessage(axis_, peer);
    return named([&] { return Transport::of(axis_).adopt(*group_, start()); });
  }

  // Messages that are posted together have no Work of their own.
  WorkPtr named(c10::function_ref<WorkPtr()> start) const {
    WorkPtr posted;
    namingLostMessage(axis_, [&] { posted = start(); });
    return posted ? WorkPtr(c10::make_intrusive<StageMessages>(std::move(posted), axis_)) : posted;
  }

  const Axis& axis_;
  c10::intrusive_ptr<c10d::ProcessGroup> group_;
};

c10::intrusive_ptr<c10d::ProcessGroup> stageLink(const std::string& mesh, int64_t axis) {
  return c10::make_intrusive<StageLink>(Mesh::named(mesh).axes.at(axis));
}

std::vector<Shape> numbersOfStages(const Shape& numbers, const std::string& mesh, int64_t axis) {
  const traffic::Cause cause(kPipelineCause);
  return fromAllRanks(numbers, Mesh{"", {Mesh::named(mesh).axes.at(axis)}});
}

// Overwrites the tensor with the values that it has at coordinate `owner`.
void copyFromStage(const Tensor& tensor, const std::string& mesh, int64_t axis, int64_t owner) {
  const traffic::Cause cause(kPipelineCause);
  const at::NoGradGuard noGrad;
  const Tensor values =
      Group(Mesh::named(mesh).axes.at(axis)).broadcast(flat(tensor), static_cast<int>(owner));
  if (!values.is_alias_of(tensor)) tensor.copy_(values.view(tensor.sizes()));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.def(conservative("stage_link(str mesh, int axis) -> __torch__.torch.classes.c10d.ProcessGroup"),
        stageLink);
  m.def(conservative("numbers_along(int[] numbers, str mesh, int axis) -> int[][]"), numbersOfStages);
  m.def(conservative("copy_from_stage(Tensor tensor, str mesh, int axis, int owner) -> ()"), copyFromStage);
}

}  // namespace shardwright
