#include "plugin/tensor/replays.h"

#include <torch/csrc/autograd/graph_task.h>

#include <mutex>

#include "plugin/comm/streams.h"

namespace shardwright::replays {
namespace {

struct Eras {
  std::mutex mutex;
  uint64_t count = 0;
  int openCalls = 0, task = -1;
  bool capturing = false;
} eras;

}  // namespace

uint64_t era(c10::Device device) {
  const bool capturing = streams::isCapturing(device);
  if (!streams::hasCaptured()) return 0;
  const int task = torch::autograd::get_current_graph_task_id();
  const std::lock_guard lock(eras.mutex);
  if (capturing != eras.capturing || (task != eras.task && !capturing) || (task < 0 && eras.openCalls == 0))
    ++eras.count;
  eras.capturing = capturing;
  eras.task = task;
  return eras.count;
}

void beginCall() {
  const std::lock_guard lock(eras.mutex);
  if (eras.openCalls++ == 0) ++eras.count;
}

void endCall() {
  const std::lock_guard lock(eras.mutex);
  --eras.openCalls;
}

}  // namespace shardwright::replays
