// An accelerator's streams, for any vendor. On the host all of this does nothing.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <atomic>

namespace shardwright::streams {

using MaybeStream = std::optional<c10::Stream>;

namespace detail {
extern std::atomic<bool> several;
}

MaybeStream current(at::Device device);
/// Whether current() has ever met a stream other than the default one. Until then nothing needs ordering.
inline bool severalInUse() { return detail::several.load(std::memory_order_relaxed); }

/// Makes the current stream wait for all that `earlier` has been given so far.
void follow(const MaybeStream& earlier);
/// Runs `work` on `stream`, after all that the current stream has been given and before all that it will be.
void runOn(const MaybeStream& stream, c10::function_ref<void()> work);
/// Keeps the tensor's memory from being used again before the current stream is done with it.
void noteUse(const at::Tensor& tensor);
/// A vendor's answer to the next question, for releases of torch whose streams have none.
inline bool (*captureProbe)(const c10::Stream&) = nullptr;
/// Whether the current stream is being captured into a graph.
bool isCapturing(at::Device device);
/// Whether isCapturing() has ever said so.
bool hasCaptured();

/// A host tensor on `device`, without the wait that a copy from pageable memory ends in. A recorded graph
/// keeps the result as a constant.
at::Tensor upload(const at::Tensor& tensor, at::Device device);

}  // namespace shardwright::streams
