// The CUDA runtime's errors and devices.
#include <utility>

#include "tests/simgpu/device/capture.h"
#include "tests/simgpu/device/memory.h"
#include "tests/simgpu/device/runtime.h"

namespace simgpu::runtime {
namespace {

int deviceCount() { return static_cast<int>(visibleDevices().size()); }

cudaDeviceProp propertiesOf(int device) {
  cudaDeviceProp p{};
  const int capability = static_cast<int>(setting("SIMGPU_CAPABILITY", 80));
  std::snprintf(p.name, sizeof(p.name), "Simulated GPU");
  p.major = capability / 10;
  p.minor = capability % 10;
  p.uuid.bytes[0] = static_cast<char>(p.pciBusID = visibleDevices()[device] + 1);
  p.totalGlobalMem = capacity();
  p.multiProcessorCount = 4;  // Few, so that small tensors take several rounds of a grid.
  p.maxThreadsPerMultiProcessor = 2048;
  p.maxBlocksPerMultiProcessor = 32;
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024;
  p.maxThreadsDim[2] = 64;
  p.maxGridSize[0] = INT32_MAX;
  p.maxGridSize[1] = p.maxGridSize[2] = 65535;
  p.warpSize = 32;
  p.regsPerBlock = p.regsPerMultiprocessor = 65536;
  p.sharedMemPerBlock = 48 << 10;
  p.sharedMemPerBlockOptin = p.sharedMemPerMultiprocessor = 163 << 10;
  p.l2CacheSize = 40 << 20;
  p.unifiedAddressing = p.canMapHostMemory = p.memoryPoolsSupported = 1;
  return p;
}

}  // namespace

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(lastError, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return lastError; }
const char* cudaGetErrorName(cudaError_t) { return "cudaError"; }
const char* cudaGetErrorString(cudaError_t code) {
  return code == cudaSuccess ? "no error" : lastMessage.c_str();
}
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION / 1000 * 1000 + 90); }
cudaError_t cudaGetDevice(int* device) { return answer(device, currentDevice); }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = deviceCount();
  return *count > 0 ? cudaSuccess : refuse(cudaErrorNoDevice, "no CUDA-capable device is detected");
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= deviceCount()) return refuse(cudaErrorInvalidDevice, "invalid device ordinal");
  return locked([&](Machine& m, Lock&) { m.useContext(currentDevice = device); });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (device < 0 || device >= deviceCount()) return refuse(cudaErrorInvalidDevice, "invalid device ordinal");
  return answer(properties, propertiesOf(device));
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int device) {
  cudaDeviceProp p;
  if (const cudaError_t status = cudaGetDeviceProperties(&p, device)) return status;
  switch (which) {
    case cudaDevAttrMultiProcessorCount:
      return answer(value, p.multiProcessorCount);
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return answer(value, p.maxThreadsPerMultiProcessor);
    case cudaDevAttrMaxThreadsPerBlock:
      return answer(value, p.maxThreadsPerBlock);
    case cudaDevAttrMaxGridDimX:
      return answer(value, p.maxGridSize[0]);
    case cudaDevAttrMaxGridDimY:
      return answer(value, p.maxGridSize[1]);
    case cudaDevAttrMaxGridDimZ:
      return answer(value, p.maxGridSize[2]);
    case cudaDevAttrMaxBlocksPerMultiprocessor:
      return answer(value, p.maxBlocksPerMultiProcessor);
    case cudaDevAttrWarpSize:
      return answer(value, p.warpSize);
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return answer(value, p.sharedMemPerBlock);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return answer(value, p.sharedMemPerBlockOptin);
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return answer(value, p.sharedMemPerMultiprocessor);
    case cudaDevAttrComputeCapabilityMajor:
      return answer(value, p.major);
    case cudaDevAttrComputeCapabilityMinor:
      return answer(value, p.minor);
    case cudaDevAttrMemoryPoolsSupported:
      return answer(value, p.memoryPoolsSupported);
    default:
      return answer(value, 0);
  }
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int length, int device) {
  std::snprintf(id, length, "0000:%02x:00.0", propertiesOf(device).pciBusID);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, 1); }
cudaError_t cudaDeviceEnablePeerAccess(int, unsigned) { return cudaSuccess; }
cudaError_t cudaProfilerStart() { return cudaSuccess; }
cudaError_t cudaProfilerStop() { return cudaSuccess; }

cudaError_t cudaDeviceSynchronize() {
  return locked([](Machine& m, Lock& lock) {
    forbidInCapture("cudaDeviceSynchronize", currentDevice);
    m.count("sync.device");
    m.useContext(currentDevice);
    m.synchronize(lock, m.everythingOn(currentDevice));
  });
}

}  // extern "C"
}  // namespace simgpu::runtime
