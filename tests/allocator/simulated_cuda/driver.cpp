// The driver's virtual memory, and the little else that PyTorch asks of the driver and of NVML.
#include <dlfcn.h>

#include "tests/allocator/simulated_cuda/machine.h"

using namespace shardwright::allocator;
using namespace shardwright::allocator::simulated;

namespace {

template <typename Action>
CUresult driver(const Action& action) {
  return call(CUDA_ERROR_UNKNOWN, action);
}

CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

// An import, possible only within the process, is one more reference to the same handle.
std::multiset<PageHandle>& imports() {
  static auto* imports = new std::multiset<PageHandle>;
  return *imports;
}

}  // namespace

extern "C" {

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void*>(unsupported);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char** text) {
  return driver([&](auto&) { *text = "simulated failure"; });
}
CUresult cuDeviceGet(CUdevice* device, int index) {
  return driver([&](auto&) { *device = index; });
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  *value = which == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED ||
           which == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED ||
           which == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;
  return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned*, int* active) {
  return driver([&](auto&) { *active = 1; });
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  return driver([&](auto& device) { *context = reinterpret_cast<CUcontext>(&device); });
}
CUresult cuLogsRegisterCallback(CUlogsCallback, void*, CUlogsCallbackHandle*) { return CUDA_SUCCESS; }

CUresult cuMemGetAllocationGranularity(size_t* granule, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return driver([&](auto& device) { *granule = device.granule(); });
}
CUresult cuMemAddressReserve(CUdeviceptr* begin, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
  return driver([&](auto& device) {
    *begin = device.reserve(bytes);
    return *begin != 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
  });
}
CUresult cuMemAddressFree(CUdeviceptr begin, size_t bytes) {
  return driver([&](auto& device) { device.unreserve({begin, bytes}); });
}
CUresult cuMemCreate(CUmemGenericAllocationHandle* page, size_t bytes, const CUmemAllocationProp* properties,
                     unsigned long long) {
  return driver([&](auto&) {
    *page = gpu(properties->location.id).createPage(bytes).value_or(0);
    return *page != 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
  });
}
CUresult cuMemRelease(CUmemGenericAllocationHandle page) {
  return driver([&](auto& device) {
    if (!imports().extract(page)) device.releasePage(page);
  });
}
CUresult cuMemMap(CUdeviceptr at, size_t bytes, size_t, CUmemGenericAllocationHandle page,
                  unsigned long long) {
  return driver([&](auto& device) { device.map({at, bytes}, page); });
}
CUresult cuMemSetAccess(CUdeviceptr at, size_t bytes, const CUmemAccessDesc* access, size_t count) {
  return driver([&](auto& device) {
    for (size_t i = 0; i < count; i++) {
      if (access[i].location.id != selected) device.addPeer(access[i].location.id);
    }
    device.grantAccess({at, bytes});
  });
}
CUresult cuMemUnmap(CUdeviceptr at, size_t bytes) {
  return driver([&](auto& device) { device.unmap({at, bytes}); });
}
CUresult cuMemExportToShareableHandle(void* descriptor, CUmemGenericAllocationHandle page,
                                      CUmemAllocationHandleType, unsigned long long) {
  return driver([&](auto&) { *static_cast<int*>(descriptor) = descriptorHolding(page); });
}
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* page, void* descriptor,
                                        CUmemAllocationHandleType) {
  return driver([&](auto&) { *page = *imports().insert(valueIn(descriptor)); });
}

int nvmlInit_v2() { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char*, void**) { return 0; }
int nvmlDeviceGetGpuFabricInfoV(void*, void*) { return 0; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return 0; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return 0; }
int nvmlSystemGetCudaDriverVersion_v2() { return 0; }
int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) {
  *count = 0;
  return 0;
}

}  // extern "C"
