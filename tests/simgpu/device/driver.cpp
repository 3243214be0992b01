// The driver's contexts and virtual memory, and the little that PyTorch asks of NVML.
#include <cuda.h>
#include <dlfcn.h>

#include "tests/simgpu/device/machine.h"
#include "tests/simgpu/device/memory.h"

namespace simgpu::driver {
namespace {

CUresult refusal(const Error& error) {
  return error.code == cudaErrorMemoryAllocation ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_INVALID_VALUE;
}

CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

CUcontext contextOf(int device) { return reinterpret_cast<CUcontext>(pointerTo(device + 1)); }

}  // namespace

extern "C" {

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (*function == nullptr) *function = reinterpret_cast<void*>(unsupported);
  if (result != nullptr) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return static_cast<CUresult>(cudaDriverGetVersion(version)); }
CUresult cuGetErrorString(CUresult, const char** message) { return answer(message, "refused by simgpu"); }
CUresult cuDeviceGet(CUdevice* device, int index) { return answer(device, index); }
CUresult cuCtxGetCurrent(CUcontext* context) { return answer(context, contextOf(currentDevice)); }
CUresult cuCtxSetCurrent(CUcontext) { return CUDA_SUCCESS; }
CUresult cuLogsRegisterCallback(CUlogsCallback, void*, CUlogsCallbackHandle*) { return CUDA_SUCCESS; }
CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle) { return CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return answer(value, which == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED ||
                           which == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED ||
                           which == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned*, int* active) {
  return lockedOr<refusal>([&](Lock&) { *active = machine().counters.contains(text("context.", device)); });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = contextOf(device);
  return lockedOr<refusal>([&](Lock&) { machine().useContext(device); });
}

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return answer(bytes, kGranule);
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
  return lockedOr<refusal>([&](Lock&) { *address = reinterpret_cast<CUdeviceptr>(reserveAddresses(bytes)); });
}

CUresult cuMemAddressFree(CUdeviceptr, size_t) { return CUDA_SUCCESS; }

CUresult cuMemCreate(CUmemGenericAllocationHandle* page, size_t bytes, const CUmemAllocationProp* properties,
                     unsigned long long) {
  if (bytes == 0 || bytes % kGranule != 0) return CUDA_ERROR_INVALID_VALUE;
  return lockedOr<refusal>([&](Lock&) {
    machine().count("driver.allocate");
    *page = createPage(properties->location.id, bytes);
    if (*page == 0) throw Error(cudaErrorMemoryAllocation, "out of memory");
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle page) {
  return lockedOr<refusal>([&](Lock&) { releasePage(page); });
}

CUresult cuMemMap(CUdeviceptr address, size_t, size_t, CUmemGenericAllocationHandle page,
                  unsigned long long) {
  return lockedOr<refusal>([&](Lock&) { mapPage(pointerTo(address), page); });
}

CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) { return CUDA_SUCCESS; }

// It does not wait for the device, so all work on the range must be known to have ended.
CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
  return lockedOr<refusal>([&](Lock&) {
    static auto* const host = new Stream{.device = currentDevice};
    machine().enqueue(*host);
    machine().touch(*host, "cuMemUnmap", {{{pointerTo(address), bytes, true}}});
    unmapPages(pointerTo(address), bytes);
  });
}

int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { return answer(count, setting("SIMGPU_GPUS", 2)); }
int nvmlDeviceGetHandleByPciBusId_v2(const char*, void** device) { return answer(device, nullptr); }
int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) { return answer(count, 0); }
int nvmlSystemGetCudaDriverVersion_v2(int* version) { return cudaDriverGetVersion(version); }
int nvmlDeviceGetGpuFabricInfoV(void*, void*) { return 0; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return unsupported(); }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return unsupported(); }

}  // extern "C"
}  // namespace simgpu::driver
