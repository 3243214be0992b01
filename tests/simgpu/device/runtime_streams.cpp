// The CUDA runtime's streams, all of which are non-blocking, and its events.
#include <chrono>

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
};

Event& eventOf(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

cudaError_t poll(const Clock& clock, Time::time_point since) {
  Machine& m = machine();
  if (!m.host.covers(clock) && (!m.finished(clock) || Time::now() < since + kLag)) return cudaErrorNotReady;
  m.host.join(clock);
  return cudaSuccess;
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
    m.count("sync.stream");
    m.synchronize(lock, m.stream(stream).clock);
  });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const Lock lock(machine().mutex);
  return poll(machine().stream(stream).clock, {});
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return locked([&](Machine& m, Lock&) {
    m.count("stream.wait");
    m.stream(stream).clock.join(eventOf(event).clock);
  });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  return guarded([&] {
    launch(stream, "a host function", {});
    function(argument);
  });
}

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t callback, void* argument,
                                  unsigned) {
  return guarded([&] {
    launch(stream, "a callback", {});
    callback(stream, cudaSuccess, argument);
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return answer(event, reinterpret_cast<cudaEvent_t>(new Event{.device = currentDevice}));
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return locked([&](Machine&, Lock&) { delete &eventOf(event); });
}

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t stream) {
  return locked([&](Machine& m, Lock&) {
    Event& event = eventOf(handle);
    if (event.device != m.stream(stream).device)
      fail(cudaErrorInvalidResourceHandle, "an event was recorded on another device's stream");
    event.clock = m.stream(stream).clock;
    event.recorded = Time::now();
  });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Lock lock(machine().mutex);
  return poll(eventOf(event).clock, eventOf(event).recorded);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return locked([&](Machine& m, Lock& lock) {
    m.count("sync.event");
    m.synchronize(lock, eventOf(event).clock);
  });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const std::chrono::duration<float, std::milli> elapsed = eventOf(end).recorded - eventOf(start).recorded;
  return answer(milliseconds, elapsed.count());
}

// No stream is ever being captured.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return answer(status, cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) {
  return notSimulated("a CUDA graph");
}
}  // extern "C"
}  // namespace simgpu::runtime
