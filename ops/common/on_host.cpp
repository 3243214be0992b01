#include "ops/common/on_host.h"

#include <ATen/ops/tensor.h>

#include "plugin/comm/recording.h"
#include "plugin/comm/traffic.h"
#include "plugin/training/graph_replays.h"

namespace shardwright {

struct HostCopy {
  Tensor values;
  uint64_t stamp, call;
};

bool canReadValues(const Mesh& mesh) {
  return !isVirtual(mesh) && !isRecording() && !streams::isCapturing(at::Device(mesh.axes[0].device));
}

Tensor onHost(const Tensor& integers, bool again) {
  // One rank alone may have lost its copy, so all gather in any case.
  const Tensor whole = gathered(integers);
  const auto fetched = [&] { return whole.cpu().to(at::kLong).contiguous(); };
  if (whole.is_cpu() || !isSharded(integers)) return fetched();
  Value& value = valueOf(integers);
  const Record& record = value.record();
  const uint64_t call = replays::openCall();
  // Memory that the program has had may have changed without a trace.
  const bool sameCall = again && call != 0 && !record.rawWrites.enabled() && !record.exposure;
  const std::shared_ptr<const HostCopy>& copy = value.hostCopy;
  const bool holds =
      copy && copy->stamp == record.stamp() && (isDifferentiating() || (sameCall && copy->call == call));
  if (!holds) value.hostCopy = std::make_shared<const HostCopy>(HostCopy{fetched(), record.stamp(), call});
  return copy->values;
}

Tensor onDevice(at::IntArrayRef numbers, at::Device device) {
  return streams::upload(at::tensor(numbers, at::kLong), device);
}

Owners ownersIn(const Split& split) {
  Owners owners;
  owners.reserve(split.size());
  for (const Run& run : split.runs({0, split.size()})) owners.insert(owners.end(), run.length, run.owner);
  return owners;
}

void extend(std::vector<Run>& runs, Run run) {
  if (run.length == 0) return;
  if (runs.empty() || runs.back().owner != run.owner) return runs.push_back(run);
  runs.back().length += run.length;
}

}  // namespace shardwright
