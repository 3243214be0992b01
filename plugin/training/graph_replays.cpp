#include "plugin/training/graph_replays.h"

#include <mutex>

#include "plugin/tensor/value.h"

namespace shardwright::replays {
namespace {

struct Eras {
  std::mutex mutex;
  uint64_t count = 0, calls = 0;
  int openCalls = 0;
  bool capturing = false;
} eras;

}  // namespace

uint64_t era(c10::Device device) {
  const bool capturing = streams::isCapturing(device);
  if (!streams::hasCaptured()) return 0;
  const std::lock_guard lock(eras.mutex);
  if (capturing != eras.capturing || (!inBackward() && eras.openCalls == 0)) ++eras.count;
  eras.capturing = capturing;
  return eras.count;
}

void beginCall() {
  const std::lock_guard lock(eras.mutex);
  if (eras.openCalls++ > 0) return;
  ++eras.count;
  ++eras.calls;
}

void endCall() {
  const std::lock_guard lock(eras.mutex);
  --eras.openCalls;
}

uint64_t openCall() {
  const std::lock_guard lock(eras.mutex);
  return eras.openCalls > 0 ? eras.calls : 0;
}

}  // namespace shardwright::replays
