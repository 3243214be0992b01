#include "allocator/cuda/cuda_device.h"

#include <c10/cuda/CUDAFunctions.h>

#include <algorithm>
#include <memory>
#include <string>

namespace shardwright::allocator {
namespace {

void* lookUp(const char* name) {
  constexpr unsigned kAbi = 12000;  // the signatures below have not changed since
  void* function = nullptr;
  cudaDriverEntryPointQueryResult result{};
  checkCuda(cudaGetDriverEntryPointByVersion(name, &function, kAbi, cudaEnableDefault, &result), name);
  if (result != cudaDriverEntryPointSuccess || !function) {
    throw DeviceError(std::string("the NVIDIA driver lacks ") + name + "; update the driver");
  }
  return function;
}

#define SW_DRIVER(name)                                                           \
  ([] {                                                                           \
    static const auto found = reinterpret_cast<decltype(&(name))>(lookUp(#name)); \
    return found;                                                                 \
  }())

void checkDriver(CUresult status, const char* call) {
  if (status == CUDA_SUCCESS) return;
  const char* text = nullptr;
  SW_DRIVER(cuGetErrorString)(status, &text);
  throw DeviceError(std::string(call) + " failed: " + (text ? text : "unknown error"));
}

#define SW_CU(name, ...) checkDriver(SW_DRIVER(name)(__VA_ARGS__), #name)
#define SW_CUDA(name, ...) checkCuda(name(__VA_ARGS__), #name)

// True, with the thread's last error cleared, if the call ended in the error that is `expected`.
bool endedIn(cudaError_t expected, cudaError_t status, const char* call) {
  if (status != expected) checkCuda(status, call);
  if (status == expected) cudaGetLastError();
  return status == expected;
}

cudaEvent_t toEvent(Event event) { return static_cast<cudaEvent_t>(toPointer(event)); }

}  // namespace

void checkCuda(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw DeviceError(std::string(call) + " failed: " + cudaGetErrorString(status));
}

DriverScope::DriverScope(int device) : device_(device) {
  c10::DeviceIndex previous = 0;
  checkCuda(c10::cuda::GetDevice(&previous), "cudaGetDevice");
  previous_ = previous;  // NOLINT(bugprone-signed-char-misuse)
  // Even if it is selected already: a new thread has no context until it makes this call.
  checkCuda(c10::cuda::SetDevice(static_cast<c10::DeviceIndex>(device), true), "cudaSetDevice");
  cudaThreadExchangeStreamCaptureMode(&mode_);
}

DriverScope::~DriverScope() {
  cudaThreadExchangeStreamCaptureMode(&mode_);
  // Unlike cudaSetDevice, this makes no context on a device that the program never used.
  if (previous_ != device_) c10::cuda::MaybeSetDevice(static_cast<c10::DeviceIndex>(previous_));
}

MemoryInfo CudaDevice::memory() {
  const DriverScope scope(index_);
  MemoryInfo info;
  SW_CUDA(cudaMemGetInfo, &info.free, &info.total);
  return info;
}

Address CudaDevice::allocateSegment(size_t bytes) {
  const DriverScope scope(index_);
  void* segment = nullptr;
  return endedIn(cudaErrorMemoryAllocation, cudaMalloc(&segment, bytes), "cudaMalloc") ? 0
                                                                                       : toAddress(segment);
}

void CudaDevice::freeSegment(Address segment) {
  const DriverScope scope(index_);
  SW_CUDA(cudaFree, toPointer(segment));
}

int CudaDevice::attribute(CUdevice_attribute which) const {
  CUdevice device = 0;
  int value = 0;
  SW_CU(cuDeviceGet, &device, index_);
  SW_CU(cuDeviceGetAttribute, &value, which, device);
  return value;
}

CUmemAllocationProp CudaDevice::pageProperties() {
  if (!pageProperties_) {
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, index_};
    // Both must be asked for when a page is made: the first for IPC, the second for NCCL over InfiniBand.
    if (attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)) {
      properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    }
    properties.allocFlags.gpuDirectRDMACapable =
        attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
    pageProperties_ = properties;
  }
  return *pageProperties_;
}

size_t CudaDevice::granule() {
  const DriverScope scope(index_);
  if (!attribute(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)) return 0;
  const CUmemAllocationProp properties = pageProperties();
  size_t granule = 0;
  SW_CU(cuMemGetAllocationGranularity, &granule, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
  return granule;
}

Address CudaDevice::reserve(size_t bytes) {
  const DriverScope scope(index_);
  CUdeviceptr begin = 0;
  const CUresult status = SW_DRIVER(cuMemAddressReserve)(&begin, bytes, 0, 0, 0);
  if (status == CUDA_ERROR_OUT_OF_MEMORY) return 0;
  checkDriver(status, "cuMemAddressReserve");
  return begin;
}

void CudaDevice::unreserve(Extent range) {
  const DriverScope scope(index_);
  SW_CU(cuMemAddressFree, range.begin, range.size);
}

std::optional<PageHandle> CudaDevice::createPage(size_t bytes) {
  const DriverScope scope(index_);
  const CUmemAllocationProp properties = pageProperties();
  CUmemGenericAllocationHandle page = 0;
  const CUresult status = SW_DRIVER(cuMemCreate)(&page, bytes, &properties, 0);
  if (status == CUDA_ERROR_OUT_OF_MEMORY) return std::nullopt;
  checkDriver(status, "cuMemCreate");
  return page;
}

void CudaDevice::releasePage(PageHandle page) {
  const DriverScope scope(index_);
  if (const auto exported = exportedPages_.extract(page)) withdrawDescriptor(exported.mapped());
  SW_CU(cuMemRelease, page);
}

void CudaDevice::map(Extent at, PageHandle page) {
  const DriverScope scope(index_);
  SW_CU(cuMemMap, at.begin, at.size, 0, page, 0);
}

void CudaDevice::grantAccess(Extent mapped) {
  const DriverScope scope(index_);
  const auto access = [](int device) {
    return CUmemAccessDesc{{CU_MEM_LOCATION_TYPE_DEVICE, device}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  };
  std::vector devices{access(index_)};
  for (const int peer : peers_) devices.push_back(access(peer));
  SW_CU(cuMemSetAccess, mapped.begin, mapped.size, devices.data(), devices.size());
}

void CudaDevice::unmap(Extent mapped) {
  const DriverScope scope(index_);
  SW_CU(cuMemUnmap, mapped.begin, mapped.size);
}

void CudaDevice::addPeer(int peer) {
  if (peer == index_ || std::ranges::count(peers_, peer) != 0) return;
  {
    const DriverScope scope(peer);  // this opens plain segments; pages and pools are opened one by one
    endedIn(cudaErrorPeerAccessAlreadyEnabled, cudaDeviceEnablePeerAccess(index_, 0),
            "cudaDeviceEnablePeerAccess");
  }
  if (pool_) openPool(pool_, peer);
  peers_.push_back(peer);
}

Stream CudaDevice::createStream() {
  const DriverScope scope(index_);
  cudaStream_t stream = nullptr;
  SW_CUDA(cudaStreamCreateWithFlags, &stream, cudaStreamNonBlocking);
  return toAddress(stream);
}

Event CudaDevice::createEvent() {
  const DriverScope scope(index_);
  cudaEvent_t event = nullptr;
  SW_CUDA(cudaEventCreateWithFlags, &event, cudaEventDisableTiming);
  return toAddress(event);
}

Stream CudaDevice::relayFor(int device, cudaStream_t stream) {
  for (const auto& [relay, relayed] : relays_) {
    if (relayed.device == device && relayed.stream == stream) return relay;
  }
  const Event event = CudaDevice(device, options_).createEvent();
  return relays_.emplace(createStream(), Relayed{device, stream, event}).first->first;
}

void CudaDevice::record(Event event, Stream stream) {
  if (const auto relay = relays_.find(stream); relay != relays_.end()) {
    const Relayed& relayed = relay->second;
    CudaDevice(relayed.device, options_).record(relayed.event, toAddress(relayed.stream));
    wait(stream, relayed.event);
  }
  const DriverScope scope(index_);
  SW_CUDA(cudaEventRecord, toEvent(event), toCuda(stream));
}

bool CudaDevice::reached(Event event) {
  const DriverScope scope(index_);
  return !endedIn(cudaErrorNotReady, cudaEventQuery(toEvent(event)), "cudaEventQuery");
}

void CudaDevice::wait(Stream stream, Event event) {
  const DriverScope scope(index_);
  SW_CUDA(cudaStreamWaitEvent, toCuda(stream), toEvent(event), 0);
}

void CudaDevice::synchronize() {
  const DriverScope scope(index_);
  SW_CUDA(cudaDeviceSynchronize);
}

bool CudaDevice::capturing(Stream stream) {
  if (const auto relay = relays_.find(stream); relay != relays_.end()) {
    return CudaDevice(relay->second.device, options_).capturing(toAddress(relay->second.stream));
  }
  const DriverScope scope(index_);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  // The default stream answers with this error while a blocking stream is captured.
  return endedIn(cudaErrorStreamCaptureImplicit, cudaStreamIsCapturing(toCuda(stream), &status),
                 "cudaStreamIsCapturing") ||
         status != cudaStreamCaptureStatusNone;
}

// A pool of its own, so that its threshold and its trimming affect no other library.
cudaMemPool_t CudaDevice::pool() {
  if (pool_) return pool_;
  if (!attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)) {
    throw DeviceError("this device has no stream-ordered pools; use caching mode");
  }
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.handleTypes = options_.ipc ? cudaMemHandleTypePosixFileDescriptor : cudaMemHandleTypeNone;
  properties.location = {cudaMemLocationTypeDevice, index_};
  cudaMemPool_t pool = nullptr;
  SW_CUDA(cudaMemPoolCreate, &pool, &properties);
  try {
    uint64_t threshold = options_.releaseThreshold;
    SW_CUDA(cudaMemPoolSetAttribute, pool, cudaMemPoolAttrReleaseThreshold, &threshold);
    // Or the driver may make any allocation wait for another stream's free, and so for a pending send.
    int mayAddWaits = 0;
    SW_CUDA(cudaMemPoolSetAttribute, pool, cudaMemPoolReuseAllowInternalDependencies, &mayAddWaits);
    for (const int peer : peers_) openPool(pool, peer);
  } catch (const DeviceError&) {
    cudaMemPoolDestroy(pool);
    throw;
  }
  return pool_ = pool;
}

void CudaDevice::openPool(cudaMemPool_t pool, int device) {
  const DriverScope scope(index_);
  const cudaMemAccessDesc access{{cudaMemLocationTypeDevice, device}, cudaMemAccessFlagsProtReadWrite};
  SW_CUDA(cudaMemPoolSetAccess, pool, &access, 1);
}

Address CudaDevice::allocateAsync(size_t bytes, Stream stream) {
  const DriverScope scope(index_);
  void* block = nullptr;
  // A graph's node takes on the properties of its pool, and may not be shareable.
  const cudaError_t status = options_.ipc && capturing(stream)
                                 ? cudaMallocAsync(&block, bytes, toCuda(stream))
                                 : cudaMallocFromPoolAsync(&block, bytes, pool(), toCuda(stream));
  return endedIn(cudaErrorMemoryAllocation, status, "cudaMallocFromPoolAsync") ? 0 : toAddress(block);
}

bool CudaDevice::freeAsync(Address address, Stream stream) {
  const DriverScope scope(index_);
  return !endedIn(cudaErrorInvalidValue, cudaFreeAsync(toPointer(address), toCuda(stream)), "cudaFreeAsync");
}

size_t CudaDevice::poolBytes() {
  const DriverScope scope(index_);
  uint64_t bytes = 0;
  if (pool_) SW_CUDA(cudaMemPoolGetAttribute, pool_, cudaMemPoolAttrReservedMemCurrent, &bytes);
  return bytes;
}

size_t CudaDevice::poolPeakBytes() {
  if (!pool_) return 0;
  const DriverScope scope(index_);
  uint64_t bytes = 0;
  uint64_t reset = 0;
  SW_CUDA(cudaMemPoolGetAttribute, pool_, cudaMemPoolAttrReservedMemHigh, &bytes);
  SW_CUDA(cudaMemPoolSetAttribute, pool_, cudaMemPoolAttrReservedMemHigh, &reset);
  return bytes;
}

void CudaDevice::trimPool() {
  const DriverScope scope(index_);
  if (pool_) SW_CUDA(cudaMemPoolTrimTo, pool_, 0);
}

size_t CudaDevice::graphBytes() {
  const DriverScope scope(index_);
  uint64_t bytes = 0;
  SW_CUDA(cudaDeviceGetGraphMemAttribute, index_, cudaGraphMemAttrReservedMemCurrent, &bytes);
  return bytes;
}

void CudaDevice::trimGraphs() {
  const DriverScope scope(index_);
  SW_CUDA(cudaDeviceGraphMemTrim, index_);
}

Ticket CudaDevice::exportPage(PageHandle page) {
  if (const auto found = exportedPages_.find(page); found != exportedPages_.end()) return found->second;
  const auto open = [index = index_, page] {
    const DriverScope scope(index);
    int number = -1;
    SW_CU(cuMemExportToShareableHandle, &number, page, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    return Descriptor(number);
  };
  open();  // so that a failure is reported in the process that can do something about it
  return exportedPages_.emplace(page, offerDescriptor(open)).first->second;
}

PageHandle CudaDevice::importPage(Ticket ticket) {
  const Descriptor descriptor = fetchDescriptor(ticket);
  const DriverScope scope(index_);
  CUmemGenericAllocationHandle page = 0;
  SW_CU(cuMemImportFromShareableHandle, &page, toPointer(descriptor.get()),
        CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  return page;
}

Ticket CudaDevice::exportPool() {
  if (exportedPool_) return *exportedPool_;
  const DriverScope scope(index_);
  int number = -1;
  SW_CUDA(cudaMemPoolExportToShareableHandle, &number, pool(), cudaMemHandleTypePosixFileDescriptor, 0);
  exportedPool_ =
      offerDescriptor([kept = std::make_shared<Descriptor>(number)] { return Descriptor(dup(kept->get())); });
  return *exportedPool_;
}

cudaMemPool_t CudaDevice::importPool(Ticket ticket) {
  const Descriptor descriptor = fetchDescriptor(ticket);
  const DriverScope scope(index_);
  cudaMemPool_t pool = nullptr;
  SW_CUDA(cudaMemPoolImportFromShareableHandle, &pool, toPointer(descriptor.get()),
          cudaMemHandleTypePosixFileDescriptor, 0);
  openPool(pool, index_);
  return pool;
}

}  // namespace shardwright::allocator
