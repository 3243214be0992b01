#include "plugin/training/shared_random.h"

#include <ATen/Context.h>

#include <mutex>
#include <set>

#include "plugin/comm/agree.h"
#include "plugin/comm/streams.h"

namespace shardwright {
namespace {

using at::Tensor;

std::atomic<int> openScopes{0};
std::mutex apartMutex;
std::set<const Mesh*> seededApart;

Tensor stateOf(at::Generator generator) {
  const std::lock_guard lock(generator.mutex());
  return generator.get_state();
}

void setState(at::Generator generator, const Tensor& state) {
  const std::lock_guard lock(generator.mutex());
  generator.set_state(state);
}

}  // namespace

SharedRandom::SharedRandom(const Mesh& mesh, const std::optional<at::Generator>& generator, bool compare)
    : compared_(compare) {
  const at::Device device(mesh.axes[0].device);
  streams_.push_back({generator.value_or(at::globalContext().defaultGenerator(at::kCPU))});
  // A captured graph takes the state that its generator has at each replay.
  if (!generator && !device.is_cpu() && !streams::isCapturing(device))
    streams_.push_back({at::globalContext().defaultGenerator(device)});
  for (Stream& stream : streams_) stream.start = stateOf(stream.generator);
  if (!compare) return;

  uint64_t digest = 0;
  for (const Stream& stream : streams_) digest = 31 * digest + static_cast<uint64_t>(checksum(stream.start));
  const bool apart = !ranksAgree(digest, mesh);
  if (!generator && !streams::isCapturing(device)) {
    const std::lock_guard lock(apartMutex);
    apart ? static_cast<void>(seededApart.insert(&mesh)) : static_cast<void>(seededApart.erase(&mesh));
  }
  for (Stream& stream : streams_) {
    if (!apart) break;
    const Tensor first = fromFirstHost(stream.start, mesh);
    if (first.equal(stream.start)) continue;
    stream.own = std::exchange(stream.start, first);
    setState(stream.generator, first);
  }
  ++openScopes;
}

SharedRandom::~SharedRandom() {
  if (compared_) --openScopes;
  for (const Stream& stream : streams_)
    if (stream.own.defined()) setState(stream.generator, stream.own);
}

bool SharedRandom::drew() const {
  return std::ranges::any_of(streams_, [](const Stream& stream) {
    return checksum(stateOf(stream.generator)) != checksum(stream.start);
  });
}

bool SharedRandom::isNeeded(const Mesh& mesh) {
  const std::lock_guard lock(apartMutex);
  return openScopes == 0 && seededApart.contains(&mesh);
}

}  // namespace shardwright
