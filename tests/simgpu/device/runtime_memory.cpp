// The CUDA runtime's allocations and copies.
#include <cstring>
#include <optional>

#include "tests/simgpu/device/capture.h"
#include "tests/simgpu/device/memory.h"
#include "tests/simgpu/device/runtime.h"

namespace simgpu::runtime {
namespace {

void copy(Machine& m, Lock& lock, void* to, const void* from, size_t bytes, Stream& stream) {
  if (bytes == 0) return;
  const std::string kind = text("copy.", deviceOf(from) ? 'd' : 'h', '2', deviceOf(to) ? 'd' : 'h');
  m.count(kind);
  m.count("bytes." + kind, bytes);
  if (kind == "copy.d2d") m.count("bytes.copied", bytes);
  const auto isPageable = [](const void* address) {
    return hostAddress(address) == address && !isPinned(address);
  };
  std::vector<Access> accesses;
  if (!isPageable(from)) accesses.push_back({from, bytes, false});
  if (!isPageable(to)) accesses.push_back({to, bytes, true});
  m.launch(lock, stream, kind, accesses);
  std::memmove(hostAddress(to), hostAddress(from), bytes);
  stream.addNode([=](cudaStream_t on) { rethrow(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, on)); });
  // Such a copy has ended when the call returns.
  if (isPageable(to) && stream.capture == nullptr) m.host.join(stream.clock);
}

cudaError_t allocateOn(int device, void** out, size_t bytes) {
  return locked([&](Machine& m, Lock&) {
    forbidBesideCapture("cudaMalloc");
    m.count("driver.allocate");
    *out = bytes == 0 ? nullptr : allocate(device, bytes);
    if (bytes != 0 && *out == nullptr) throw Error(cudaErrorMemoryAllocation, "out of memory");
  });
}

}  // namespace

extern "C" {

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return locked([&](Machine& m, Lock&) {
    m.useContext(currentDevice);
    *total = capacity();
    *free = capacity() - bytesInUse(currentDevice);
  });
}

cudaError_t cudaMalloc(void** out, size_t bytes) { return allocateOn(currentDevice, out, bytes); }

cudaError_t cudaFree(void* address) {
  return locked([&](Machine& m, Lock& lock) {
    if (address == nullptr) return m.useContext(currentDevice);
    forbidBesideCapture("cudaFree");
    m.count("sync.free");
    m.synchronize(lock, m.everythingOn(deviceOf(address).value_or(currentDevice)));
    deallocate(address);
  });
}

cudaError_t cudaHostAlloc(void** out, size_t bytes, unsigned) {
  *out = std::aligned_alloc(4096, (bytes / 4096 + 1) * 4096);
  return cudaHostRegister(*out, bytes, 0);
}

cudaError_t cudaMallocHost(void** out, size_t bytes) { return cudaHostAlloc(out, bytes, 0); }

cudaError_t cudaFreeHost(void* address) {
  const cudaError_t status = address == nullptr ? cudaSuccess : cudaHostUnregister(address);
  if (status == cudaSuccess) std::free(address);
  return status;
}

cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned) {
  return locked([&](Machine& m, Lock&) {
    forbidBesideCapture("pinning memory");
    m.useContext(currentDevice);
    pin(address, bytes);
  });
}

cudaError_t cudaHostUnregister(void* address) {
  return locked([&](Machine&, Lock&) { unpin(address); });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  return locked([&](Machine&, Lock&) {
    const std::optional<int> device = deviceOf(address);
    *attributes = {};
    attributes->type = device              ? cudaMemoryTypeDevice
                       : isPinned(address) ? cudaMemoryTypeHost
                                           : cudaMemoryTypeUnregistered;
    attributes->device = device.value_or(currentDevice);
    if (attributes->type != cudaMemoryTypeUnregistered)
      attributes->devicePointer = const_cast<void*>(address);
    if (!device) attributes->hostPointer = const_cast<void*>(address);
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  return locked([&](Machine& m, Lock& lock) { copy(m, lock, to, from, bytes, m.stream(stream)); });
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  const cudaError_t status = cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return status == cudaSuccess ? cudaStreamSynchronize(nullptr) : status;
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t stream) {
  return guarded([&] {
    launch(stream, "memset", {{{address, bytes, true}}});
    if (bytes != 0) std::memset(hostAddress(address), value, bytes);
    addNode(stream, [=](cudaStream_t on) { rethrow(cudaMemsetAsync(address, value, bytes, on)); });
  });
}

cudaError_t cudaMemset(void* address, int value, size_t bytes) {
  return cudaMemsetAsync(address, value, bytes, nullptr);
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t*, void*) { return notSimulated("CUDA IPC"); }
cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t*, cudaEvent_t) { return notSimulated("CUDA IPC"); }
cudaError_t cudaMallocManaged(void**, size_t, unsigned) { return notSimulated("managed memory"); }

}  // extern "C"
}  // namespace simgpu::runtime
