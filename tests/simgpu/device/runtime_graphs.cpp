// The CUDA runtime's captures and graphs. A graph's destructor runs the program's callbacks, so no handle is
// destroyed under the machine's lock.
#include <utility>

#include "tests/simgpu/device/capture.h"
#include "tests/simgpu/device/runtime.h"

namespace simgpu::runtime {
namespace {

std::shared_ptr<Graph>& graphOf(void* handle) { return *static_cast<std::shared_ptr<Graph>*>(handle); }

struct UserObject {
  void* data;
  cudaHostFn_t destroy;
  std::atomic<unsigned> references;
};

}  // namespace

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, captureMode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return locked([&](Machine& m, Lock& lock) { beginCapture(lock, m.stream(stream), mode); });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* out) {
  std::shared_ptr<Graph>* graph = nullptr;
  const cudaError_t status =
      locked([&](Machine& m, Lock& lock) { endCapture(lock, m.stream(stream), graph); });
  if (status != cudaSuccess) delete std::exchange(graph, nullptr);
  *out = reinterpret_cast<cudaGraph_t>(graph);
  return status;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t* dependencies) {
  return locked([&](Machine& m, Lock&) {
    const Capture* const capture = m.stream(stream).capture;
    *status = capture == nullptr     ? cudaStreamCaptureStatusNone
              : capture->invalidated ? cudaStreamCaptureStatusInvalidated
                                     : cudaStreamCaptureStatusActive;
    if (capture == nullptr) return;
    answer(id, capture->id);
    answer(graph, reinterpret_cast<cudaGraph_t>(capture->graph));
    answer(dependencies, 0);
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  return nodes != nullptr ? notSimulated("a handle to a node") : answer(count, graphOf(graph)->nodes.size());
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  return answer(executable, reinterpret_cast<cudaGraphExec_t>(new std::shared_ptr(graphOf(graph))));
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long flags) {
  return cudaGraphInstantiate(executable, graph, flags);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete &graphOf(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete &graphOf(executable);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  if (isCapturing(stream)) return notSimulated("a graph inside a graph");
  return guarded([&] {
    count("graph.launch");
    for (const Node& node : graphOf(executable)->nodes) node(stream);
  });
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* data, cudaHostFn_t destroy,
                                 unsigned references, unsigned) {
  return answer(object, reinterpret_cast<cudaUserObject_t>(new UserObject{data, destroy, references}));
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t handle, unsigned count) {
  auto* const object = reinterpret_cast<UserObject*>(handle);
  if (object->references.fetch_sub(count) != count) return cudaSuccess;
  object->destroy(object->data);
  delete object;
  return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned count,
                                      unsigned flags) {
  if (flags != cudaGraphUserObjectMove) reinterpret_cast<UserObject*>(object)->references += count;
  return locked([&](Machine&, Lock&) {
    graphOf(graph)->kept.emplace_back(object,
                                      [count](cudaUserObject_t held) { cudaUserObjectRelease(held, count); });
  });
}

cudaError_t cudaStreamBeginCaptureToGraph(cudaStream_t, cudaGraph_t, const cudaGraphNode_t*,
                                          const cudaGraphEdgeData*, size_t, cudaStreamCaptureMode) {
  return notSimulated("a conditional node");
}

}  // extern "C"
}  // namespace simgpu::runtime
