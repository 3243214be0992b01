#include "ops/common/on_host.h"

#include <ATen/ops/tensor.h>

#include "plugin/comm/recording.h"

namespace shardwright {

bool canReadValues(const Mesh& mesh) {
  if (isVirtual(mesh) || streams::isCapturing(at::Device(mesh.axes[0].device))) return false;
  constexpr const char* kCause = "it picks rows by their values";
  if (hostWork().readsEndRecording && isRecording() && !inBackward() && needHost(kCause)) refuse(kCause);
  return !isRecording();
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

}  // namespace shardwright
