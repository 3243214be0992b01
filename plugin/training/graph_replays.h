// The replay of a CUDA graph writes to tensors unseen, and a graph must not rely on work from outside it. So
// once a process has captured one, a gathered copy lasts no longer than a model's call and its backward.
#pragma once

#include <c10/core/Device.h>

namespace shardwright::replays {

/// Equal at two moments only if no capture can have begun or ended between them, and no graph been replayed.
uint64_t era(c10::Device device);

void beginCall();
void endCall();
/// A number for the model's call that is under way, or 0 outside any.
uint64_t openCall();

}  // namespace shardwright::replays
