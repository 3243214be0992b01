#include "plugin/training/shared_random.h"

#include <ATen/Context.h>

#include <mutex>
#include <set>

#include "plugin/comm/agree.h"
#include "plugin/comm/streams.h"
#include "plugin/comm/subject.h"
#include "plugin/training/graph_replays.h"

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

std::vector<at::Generator> defaultGenerators(const Mesh& mesh) {
  const at::Device device(mesh.axes[0].device);
  std::vector generators{at::globalContext().defaultGenerator(at::kCPU)};
  // A captured graph takes the state that its generator has at each replay.
  if (!device.is_cpu() && !streams::isCapturing(device))
    generators.push_back(at::globalContext().defaultGenerator(device));
  return generators;
}

uint64_t digestOf(const std::vector<at::Generator>& generators) {
  uint64_t digest = 0;
  for (const at::Generator& generator : generators) digest = mixed(digest, checksum(stateOf(generator)));
  return digest;
}

bool isSeededApart(const Mesh& mesh) {
  const std::lock_guard lock(apartMutex);
  return seededApart.contains(&mesh);
}

}  // namespace

SharedRandom::SharedRandom(const Mesh& mesh, const std::optional<at::Generator>& generator, bool compare) {
  const std::vector<at::Generator> generators = generator ? std::vector{*generator} : defaultGenerators(mesh);
  const bool apart = compare ? !ranksAgree(digestOf(generators), mesh) : isSeededApart(mesh);
  if (compare && !generator) noteSeeds(mesh, apart);
  for (size_t k = 0; apart && k < generators.size(); ++k) {
    const Tensor own = stateOf(generators[k]), first = fromFirstHost(own, mesh);
    if (first.equal(own)) continue;
    replaced_.emplace_back(generators[k], own);
    setState(generators[k], first);
  }
  ++openScopes;
  replays::noteSharing(mesh);
}

SharedRandom::~SharedRandom() {
  --openScopes;
  for (const auto& [generator, own] : replaced_) setState(generator, own);
}

uint64_t SharedRandom::digest(const Mesh& mesh) { return digestOf(defaultGenerators(mesh)); }

void SharedRandom::noteSeeds(const Mesh& mesh, bool apart) {
  if (!apart && streams::isCapturing(at::Device(mesh.axes[0].device))) return;
  const std::lock_guard lock(apartMutex);
  apart ? static_cast<void>(seededApart.insert(&mesh)) : static_cast<void>(seededApart.erase(&mesh));
}

bool SharedRandom::isOpen() { return openScopes > 0; }

bool SharedRandom::isNeeded(const Mesh& mesh) { return !isOpen() && isSeededApart(mesh); }

}  // namespace shardwright
