#include "ops/common/on_host.h"

#include <ATen/ops/tensor.h>

#include "plugin/comm/recording.h"
#include "plugin/comm/traffic.h"
#include "plugin/training/graph_replays.h"

namespace shardwright {

struct HostCopy {
  Tensor values;
  uint64_t stamp, era;
};

bool canReadValues(const Mesh& mesh) {
  return !isVirtual(mesh) && !isRecording() && !streams::isCapturing(at::Device(mesh.axes[0].device));
}

Tensor onHost(const Tensor& integers) {
  // One rank alone may have lost its copy, so all gather in any case.
  const Tensor whole = gathered(integers);
  const auto fetched = [&] { return whole.cpu().to(at::kLong).contiguous(); };
  if (whole.is_cpu() || !isSharded(integers) || valueOf(integers).record().exposure) return fetched();
  Value& value = valueOf(integers);
  const uint64_t stamp = value.record().stamp(), era = replays::era(whole.device());
  if (!value.hostCopy || value.hostCopy->stamp != stamp || value.hostCopy->era != era)
    value.hostCopy = std::make_shared<const HostCopy>(HostCopy{fetched(), stamp, era});
  return value.hostCopy->values;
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
