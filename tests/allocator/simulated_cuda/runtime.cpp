// The runtime: devices, streams, events, memory and pools.
#include <utility>

#include "tests/allocator/simulated_cuda/machine.h"

using namespace shardwright::allocator;
using namespace shardwright::allocator::simulated;

namespace {

template <typename Action>
cudaError_t runtime(const Action& action) {
  const cudaError_t status = call(cudaErrorUnknown, action);
  if (status != cudaSuccess) lastError = status;
  return status;
}

// A handle holds its device above its number. The default stream's is 0, and means the selected device's.
constexpr unsigned kNumberBits = 32;
template <typename Handle>
Handle handleOf(uintptr_t number) {
  return static_cast<Handle>(pointerTo(uintptr_t(selected + 1) << kNumberBits | number));
}
int ownerOf(const void* handle) {
  return addressOf(handle) >> kNumberBits == 0 ? selected
                                               : static_cast<int>(addressOf(handle) >> kNumberBits) - 1;
}
SimulatedDevice& deviceOf(const void* handle) { return gpu(ownerOf(handle)); }
uintptr_t numberOf(const void* handle) { return static_cast<uint32_t>(addressOf(handle)); }

template <typename Out, typename Value>
cudaError_t answer(Out* out, Value value) {
  if (out) *out = static_cast<Out>(value);
  return cudaSuccess;
}

cudaError_t allocated(void** out, Address address) {
  *out = pointerTo(address);
  return address != 0 ? cudaSuccess : cudaErrorMemoryAllocation;
}

// Work of one device means nothing on the other, so a wait across devices lets the recording one finish.
void waitAcrossDevices(cudaEvent_t event) { deviceOf(event).finishAll(); }

}  // namespace

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(lastError, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return lastError; }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION + 90); }
cudaError_t cudaGetDeviceCount(int* count) { return answer(count, kDevices); }
cudaError_t cudaGetDevice(int* device) { return answer(device, selected); }
cudaError_t cudaSetDevice(int device) { return answer(&selected, device); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  return answer(value, which == cudaDevAttrMemoryPoolsSupported);
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, 1); }
cudaError_t cudaDeviceEnablePeerAccess(int, unsigned) { return cudaSuccess; }
cudaError_t cudaDeviceSynchronize() {
  return runtime([](auto& device) { device.synchronize(); });
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int index) {
  return runtime([&](auto&) {
    *properties = {.name = "simulated",
                   .totalGlobalMem = gpu(index).memory().total,
                   .warpSize = 32,
                   .maxThreadsPerBlock = 1024};
    properties->major = 9;
    properties->multiProcessorCount = 100;
    properties->maxThreadsPerMultiProcessor = 2048;
    for (int& size : properties->maxGridSize) size = 65535;
    for (int& size : properties->maxThreadsDim) size = 1024;
  });
}
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return runtime([&](auto& device) {
    const MemoryInfo memory = device.memory();
    *free = memory.free;
    *total = memory.total;
  });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -1);
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return runtime(
      [&](auto& device) { *stream = handleOf<cudaStream_t>(static_cast<uint32_t>(device.createStream())); });
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return runtime([&](auto&) { deviceOf(stream).synchronize(); });
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return runtime([&](auto& device) { *event = handleOf<cudaEvent_t>(device.createEvent()); });
}
cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return runtime([&](auto&) {
    if (ownerOf(event) != ownerOf(stream))
      throw std::logic_error("an event recorded on another device's stream");
    deviceOf(event).record(numberOf(event), addressOf(stream));
  });
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  return runtime(
      [&](auto&) { return deviceOf(event).reached(numberOf(event)) ? cudaSuccess : cudaErrorNotReady; });
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return runtime([&](auto&) { deviceOf(event).synchronize(); });
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return runtime([&](auto&) {
    ownerOf(event) == ownerOf(stream) ? deviceOf(stream).wait(addressOf(stream), numberOf(event))
                                      : waitAcrossDevices(event);
  });
}
cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t* handle, cudaEvent_t event) {
  return runtime([&](auto&) { *reinterpret_cast<Address*>(handle) = addressOf(event); });
}
cudaError_t cudaIpcOpenEventHandle(cudaEvent_t* event, cudaIpcEventHandle_t handle) {
  return answer(event, pointerTo(*reinterpret_cast<Address*>(&handle)));
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return runtime([&](auto&) { return answer(status, deviceOf(stream).capturing(addressOf(stream))); });
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaMalloc(void** out, size_t bytes) {
  return runtime([&](auto& device) { return allocated(out, device.allocateSegment(bytes)); });
}
cudaError_t cudaFree(void* segment) {
  return runtime([&](auto& device) {
    device.synchronize();
    if (segment) device.freeSegment(addressOf(segment));
  });
}
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* segment) {
  return runtime([&](auto&) { *reinterpret_cast<Address*>(handle) = addressOf(segment); });
}
cudaError_t cudaIpcOpenMemHandle(void** out, cudaIpcMemHandle_t handle, unsigned) {
  return allocated(out, *reinterpret_cast<Address*>(&handle));
}
cudaError_t cudaIpcCloseMemHandle(void*) { return cudaSuccess; }

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps*) {
  return answer(pool, handleOf<cudaMemPool_t>(0));
}
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void*) { return cudaSuccess; }
cudaError_t cudaMemPoolSetAccess(cudaMemPool_t, const cudaMemAccessDesc*, size_t) { return cudaSuccess; }
cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, cudaMemPoolAttr which, void* value) {
  return runtime([&](auto&) {
    SimulatedDevice& device = deviceOf(pool);
    *static_cast<uint64_t*>(value) =
        which == cudaMemPoolAttrReservedMemHigh ? device.poolPeakBytes() : device.poolBytes();
  });
}
cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t) {
  return runtime([&](auto&) { deviceOf(pool).trimPool(); });
}
cudaError_t cudaMallocAsync(void** out, size_t bytes, cudaStream_t stream) {
  return runtime(
      [&](auto&) { return allocated(out, deviceOf(stream).allocateAsync(bytes, addressOf(stream))); });
}
cudaError_t cudaMallocFromPoolAsync(void** out, size_t bytes, cudaMemPool_t, cudaStream_t stream) {
  return cudaMallocAsync(out, bytes, stream);
}
cudaError_t cudaFreeAsync(void* block, cudaStream_t stream) {
  return runtime([&](auto&) {
    return deviceOf(stream).freeAsync(addressOf(block), addressOf(stream)) ? cudaSuccess
                                                                           : cudaErrorInvalidValue;
  });
}
cudaError_t cudaDeviceGetGraphMemAttribute(int index, cudaGraphMemAttributeType, void* value) {
  return runtime([&](auto&) { *static_cast<uint64_t*>(value) = gpu(index).graphBytes(); });
}
cudaError_t cudaDeviceGraphMemTrim(int index) {
  return runtime([&](auto&) { gpu(index).trimGraphs(); });
}
cudaError_t cudaMemPoolExportToShareableHandle(void* descriptor, cudaMemPool_t pool,
                                               cudaMemAllocationHandleType, unsigned) {
  return runtime([&](auto&) { *static_cast<int*>(descriptor) = descriptorHolding(addressOf(pool)); });
}
cudaError_t cudaMemPoolImportFromShareableHandle(cudaMemPool_t* pool, void* descriptor,
                                                 cudaMemAllocationHandleType, unsigned) {
  return runtime([&](auto&) { return answer(pool, pointerTo(valueIn(descriptor))); });
}
cudaError_t cudaMemPoolExportPointer(cudaMemPoolPtrExportData* description, void* block) {
  return runtime([&](auto&) { *reinterpret_cast<Address*>(description) = addressOf(block); });
}
// An import is given back with cudaFree, so a segment stands for it.
cudaError_t cudaMemPoolImportPointer(void** out, cudaMemPool_t, cudaMemPoolPtrExportData*) {
  return cudaMalloc(out, 1);
}

}  // extern "C"
