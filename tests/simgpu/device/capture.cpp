#include "tests/simgpu/device/capture.h"

#include <algorithm>
#include <cstring>

#include "tests/simgpu/device/memory.h"

namespace simgpu {
namespace {

std::list<Capture>& captures() {
  static auto* const all = new std::list<Capture>;
  return *all;
}

[[noreturn]] void refuseCall(Capture& capture, const char* call) {
  capture.refuse(cudaErrorStreamCaptureUnsupported,
                 text("operation not permitted when stream is capturing (", call, ')'));
}

void takeBack(const Capture& capture) {
  for (auto saved = capture.saved.rbegin(); saved != capture.saved.rend(); ++saved)
    if (isMapped(saved->address, saved->bytes.size()))
      std::memcpy(hostAddress(saved->address), saved->bytes.data(), saved->bytes.size());
}

}  // namespace

thread_local cudaStreamCaptureMode captureMode = cudaStreamCaptureModeGlobal;

// Device memory that is only read is saved too: batch norm's schema does not say that it writes.
void Capture::save(const Access& access) {
  size_t& length = savedLengths[access.address];
  if (length >= access.bytes || (!access.writes && !deviceOf(access.address))) return;
  length = access.bytes;
  const auto* const data = static_cast<const char*>(hostAddress(access.address));
  saved.push_back({access.address, {data, data + access.bytes}});
}

void Capture::refuse(cudaError_t code, const std::string& message) {
  invalidated = true;
  throw Error(code, message);
}

void Capture::requireValid() {
  if (invalidated)
    refuse(cudaErrorStreamCaptureInvalidated, "operation failed due to a previous error during capture");
}

void beginCapture(Lock& lock, Stream& stream, cudaStreamCaptureMode mode) {
  static uint64_t begun = 0;
  if (stream.isDefault || stream.capture != nullptr)
    throw Error(cudaErrorStreamCaptureUnsupported, "this stream cannot begin a capture");
  // A graph is ordered against other work only when it is launched.
  stream.clock.join(machine().everythingOn(stream.device));
  machine().waitFor(lock, stream.clock);
  captures().push_back(
      {++begun, mode, std::this_thread::get_id(), {&stream}, new std::shared_ptr(std::make_shared<Graph>())});
  stream.capture = &captures().back();
}

void endCapture(Lock& lock, Stream& stream, std::shared_ptr<Graph>*& graph) {
  if (stream.capture == nullptr) throw Error(cudaErrorIllegalState, "the stream is not being captured");
  if (stream.capture->streams[0] != &stream)
    throw Error(cudaErrorStreamCaptureUnmatched, "the capture was not initiated in this stream");
  std::list<Capture> ended;
  ended.splice(ended.end(), captures(), std::ranges::find(captures(), stream.capture->id, &Capture::id));
  Capture& capture = ended.front();
  graph = capture.graph;
  Clock all;
  bool joined = true;
  for (Stream* member : capture.streams) {
    member->capture = nullptr;
    joined &= stream.clock.covers(member->latest);
    all.join(member->clock);
  }
  machine().synchronize(lock, all);
  takeBack(capture);
  capture.requireValid();
  if (!joined) throw Error(cudaErrorStreamCaptureUnjoined, "capturing stream has unjoined work");
}

Capture* captureNumbered(uint64_t id) {
  const auto found = std::ranges::find(captures(), id, &Capture::id);
  return found == captures().end() ? nullptr : &*found;
}

void forbidBesideCapture(const char* call) {
  if (captureMode == cudaStreamCaptureModeRelaxed) return;
  for (Capture& capture : captures()) {
    const bool forbids =
        capture.thread == std::this_thread::get_id()
            ? capture.mode != cudaStreamCaptureModeRelaxed
            : capture.mode == cudaStreamCaptureModeGlobal && captureMode == cudaStreamCaptureModeGlobal;
    if (forbids) refuseCall(capture, call);
  }
}

void forbidInCapture(const char* call, Stream& stream) {
  if (stream.capture != nullptr) refuseCall(*stream.capture, call);
  forbidBesideCapture(call);
}

void forbidInCapture(const char* call, int device) {
  for (Capture& capture : captures())
    if (capture.streams[0]->device == device) refuseCall(capture, call);
}

bool isCapturing(cudaStream_t stream) {
  const Lock lock(machine().mutex);
  return machine().stream(stream).capture != nullptr;
}

void addNode(cudaStream_t stream, Node node) {
  const Lock lock(machine().mutex);
  machine().stream(stream).addNode(std::move(node));
}

void Stream::addNode(Node&& node) const {
  if (capture != nullptr) (*capture->graph)->nodes.push_back(std::move(node));
}

}  // namespace simgpu
