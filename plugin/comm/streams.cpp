#include "plugin/comm/streams.h"
#include <ATen/ops/empty_like.h>

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "plugin/comm/recording.h"

namespace shardwright::streams {
namespace {

std::atomic<bool> metCapture{false};

bool hasStreams(at::Device device) { return !device.is_cpu() && !device.is_meta(); }

template <class Stream>
bool captures(const Stream& stream) {
  if constexpr (requires { stream.is_capturing(); }) return stream.is_capturing();
  return captureProbe != nullptr && captureProbe(stream);
}

}  // namespace

std::atomic<bool> detail::several{false};

MaybeStream current(at::Device device) {
  if (!hasStreams(device)) return std::nullopt;
  const c10::impl::VirtualGuardImpl vendor(device.type());
  const c10::Stream stream = vendor.getStream(device.has_index() ? device : vendor.getDevice());
  if (stream.id() != 0) detail::several.store(true, std::memory_order_relaxed);
  return stream;
}

void follow(const MaybeStream& earlier) {
  const MaybeStream now = earlier ? current(earlier->device()) : std::nullopt;
  // A capture cannot wait for work outside it, and begins only once that has ended.
  if (now == earlier || captures(*now) != captures(*earlier)) return;
  c10::Event event(earlier->device_type());
  event.record(*earlier);
  event.block(*now);
}

void runOn(const MaybeStream& stream, c10::function_ref<void()> work) {
  const MaybeStream outer = stream ? current(stream->device()) : std::nullopt;
  if (outer == stream || captures(*outer) != captures(*stream)) return work();
  {
    const c10::StreamGuard inner(*stream);
    follow(outer);
    work();
  }
  follow(stream);
}

void noteUse(const at::Tensor& tensor) {
  if (const MaybeStream now = current(tensor.device()); now && tensor.has_storage())
    c10::impl::VirtualGuardImpl(now->device_type()).recordDataPtrOnStream(tensor.storage().data_ptr(), *now);
}

bool isCapturing(at::Device device) {
  const MaybeStream now = current(device);
  const bool capturing = now && captures(*now);
  if (capturing) metCapture = true;
  return capturing;
}

bool hasCaptured() { return metCapture; }

at::Tensor upload(const at::Tensor& tensor, at::Device device) {
  if (!hasStreams(device) || !tensor.is_cpu() || tensor.layout() != at::kStrided || tensor.is_quantized() ||
      tensor.is_nested() || tensor.key_set().has(c10::DispatchKey::Python) || tensor.requires_grad())
    return tensor.to(device);
  const Unrecorded constant;
  // Even a pinned tensor is staged, as its owner may write to it before the stream gets to the copy.
  return at::empty_like(tensor, tensor.options().pinned_memory(true))
      .copy_(tensor)
      .to(device, tensor.scalar_type(), true);
}

}  // namespace shardwright::streams
