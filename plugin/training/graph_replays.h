// The replay of a CUDA graph writes to tensors unseen, and a graph must not rely on work from outside it. So
// once a process has captured one, a gathered copy lasts no longer than a model's call and its backward.
#pragma once

#include <ATen/core/Tensor.h>

namespace shardwright {
class Value;
struct Likeness;
struct Mesh;
}  // namespace shardwright

namespace shardwright::replays {

/// Equal at two moments only if no capture can have begun or ended between them, and no graph been replayed.
uint64_t era(c10::Device device);

void beginCall();
void endCall();
/// A number for the model's call that is under way, or 0 outside any.
uint64_t openCall();

/// A view of `root` has just read other ranks' data into a copy, which a capture or a replay will outdate.
/// That of a view that `isNew` in a capture is kept up to date by that graph.
void noteCopy(Value& root, bool isNew);
/// The ranks of the mesh draw the same random numbers now. A graph that is being captured remembers that.
void noteSharing(const Mesh& mesh);
/// The ranks would compare these now, were they not capturing. See replayed_inputs.h.
void noteReplicas(std::vector<at::Tensor> tensors, const Likeness& likeness);

}  // namespace shardwright::replays
