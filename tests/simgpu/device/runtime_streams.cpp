// The CUDA runtime's streams, all of which are non-blocking, and its events.
#include <chrono>

#include "tests/simgpu/device/capture.h"
#include "tests/simgpu/device/runtime.h"

namespace simgpu::runtime {
namespace {

using Time = std::chrono::steady_clock;

// The simulated GPU is far behind the host: polling sees work finish only after this long.
constexpr auto kLag = std::chrono::milliseconds(200);

struct Event {
  int device;
  Clock clock;
  Time::time_point recorded;
  /// The number of the capture in which it was last recorded, or zero.
  uint64_t capture = 0;
};

/// Shared with the graphs that record it or wait for it.
std::shared_ptr<Event>& eventOf(cudaEvent_t handle) {
  return *reinterpret_cast<std::shared_ptr<Event>*>(handle);
}

bool poll(const Clock& clock, Time::time_point since) {
  Machine& m = machine();
  if (!m.host.covers(clock) && (!m.finished(clock) || Time::now() < since + kLag)) return false;
  m.host.join(clock);
  return true;
}

[[noreturn]] void refuseCaptured(const Event& event) {
  if (Capture* const capture = captureNumbered(event.capture)) capture->invalidated = true;
  throw Error(cudaErrorCapturedEvent,
              "operation not permitted on an event last recorded in a capturing stream");
}

const Event& forTheHost(const char* call, cudaEvent_t handle) {
  const Event& event = *eventOf(handle);
  if (event.capture != 0) refuseCaptured(event);
  forbidBesideCapture(call);
  return event;
}

void record(Event& event, const Stream& stream) {
  if (event.device != stream.device)
    fail(cudaErrorInvalidResourceHandle, "an event was recorded on another device's stream");
  event.clock = stream.clock;
  event.recorded = Time::now();
  event.capture = stream.capture != nullptr ? stream.capture->id : 0;
}

// A wait for a captured event draws the stream into that capture.
void wait(Stream& stream, const Event& event) {
  Capture* const capture = captureNumbered(event.capture);
  if (event.capture != 0 && capture == nullptr) refuseCaptured(event);
  if (stream.capture != nullptr && stream.capture != capture && event.recorded != Time::time_point{})
    stream.capture->refuse(cudaErrorStreamCaptureIsolation,
                           "dependency created on uncaptured work in another stream");
  if (stream.capture == nullptr && capture != nullptr) {
    if (stream.isDefault)
      capture->refuse(cudaErrorStreamCaptureImplicit,
                      "operation would make the legacy stream depend on a capturing blocking stream");
    stream.capture = capture;
    capture->streams.push_back(&stream);
  }
  machine().count("stream.wait");
  stream.clock.join(event.clock);
}

}  // namespace

extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  answer(least, 0);
  return answer(greatest, -5);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  *stream = reinterpret_cast<cudaStream_t>(new Stream{.device = currentDevice, .priority = priority});
  return locked([](Machine& m, Lock&) { m.useContext(currentDevice); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  return locked([&](Machine& m, Lock&) { *priority = m.stream(stream).priority; });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return locked([&](Machine& m, Lock& lock) {
    forbidInCapture("cudaStreamSynchronize", m.stream(stream));
    m.count("sync.stream");
    m.synchronize(lock, m.stream(stream).clock);
  });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  bool ready = true;
  const cudaError_t status = locked([&](Machine& m, Lock&) {
    forbidInCapture("cudaStreamQuery", m.stream(stream));
    ready = poll(m.stream(stream).clock, {});
  });
  return ready ? status : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned flags) {
  return locked([&](Machine& m, Lock&) {
    Stream& stream = m.stream(handle);
    if (stream.capture == nullptr || flags != cudaEventWaitExternal) return wait(stream, *eventOf(event));
    stream.addNode([kept = eventOf(event)](cudaStream_t on) {
      const Lock lock(machine().mutex);
      wait(machine().stream(on), *kept);
    });
  });
}

// A captured function runs only when its graph is launched.
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  const Node call = [=](cudaStream_t on) {
    launch(on, "a host function", {});
    function(argument);
  };
  return guarded([&] { isCapturing(stream) ? addNode(stream, call) : call(stream); });
}

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t callback, void* argument,
                                  unsigned) {
  return guarded([&] {
    launch(stream, "a callback", {});
    callback(stream, cudaSuccess, argument);
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  auto* const made = new std::shared_ptr(std::make_shared<Event>(Event{.device = currentDevice}));
  return answer(event, reinterpret_cast<cudaEvent_t>(made));
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return locked([&](Machine&, Lock&) { delete &eventOf(event); });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t handle, unsigned flags) {
  return locked([&](Machine& m, Lock&) {
    const Stream& stream = m.stream(handle);
    if (stream.capture == nullptr || flags != cudaEventRecordExternal) return record(*eventOf(event), stream);
    stream.addNode([kept = eventOf(event)](cudaStream_t on) {
      const Lock lock(machine().mutex);
      record(*kept, machine().stream(on));
    });
  });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, cudaEventRecordDefault);
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
  bool ready = true;
  const cudaError_t status = locked([&](Machine&, Lock&) {
    const Event& event = forTheHost("cudaEventQuery", handle);
    ready = poll(event.clock, event.recorded);
  });
  return ready ? status : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  return locked([&](Machine& m, Lock& lock) {
    const Event& event = forTheHost("cudaEventSynchronize", handle);
    m.count("sync.event");
    m.synchronize(lock, event.clock);
  });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const std::chrono::duration<float, std::milli> elapsed = eventOf(end)->recorded - eventOf(start)->recorded;
  return answer(milliseconds, elapsed.count());
}

}  // extern "C"
}  // namespace simgpu::runtime
