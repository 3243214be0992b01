// The seam's CUDA side. The driver's functions are looked up at run time, so the library loads without one.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <map>
#include <vector>

#include "allocator/cuda/descriptors.h"
#include "allocator/device.h"
#include "allocator/options.h"

namespace shardwright::allocator {

inline cudaStream_t toCuda(Stream stream) {
  return reinterpret_cast<cudaStream_t>(stream);  // NOLINT(performance-no-int-to-ptr)
}
inline void* toPointer(Address address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}
inline Address toAddress(const void* pointer) { return reinterpret_cast<Address>(pointer); }

// Throws DeviceError, after clearing the thread's last error so that no later check reports it again.
void checkCuda(cudaError_t status, const char* call);

// Selects a device, and lets this thread make calls that a capture on another stream would forbid.
class DriverScope {
 public:
  explicit DriverScope(int device);
  ~DriverScope();
  DriverScope(const DriverScope&) = delete;
  DriverScope& operator=(const DriverScope&) = delete;

 private:
  int previous_ = 0;
  int device_;
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// Callers serialize all calls, as the device's allocator does with its lock.
class CudaDevice final : public Device {
 public:
  CudaDevice(int index, const Options& options) : index_(index), options_(options) {}

  int index() const { return index_; }

  MemoryInfo memory() override;
  Address allocateSegment(size_t bytes) override;
  void freeSegment(Address segment) override;
  size_t granule() override;
  Address reserve(size_t bytes) override;
  void unreserve(Extent range) override;
  std::optional<PageHandle> createPage(size_t bytes) override;
  void releasePage(PageHandle page) override;
  void map(Extent at, PageHandle page) override;
  void grantAccess(Extent mapped) override;
  void unmap(Extent mapped) override;
  void addPeer(int peer) override;
  Stream createStream() override;
  Event createEvent() override;
  void record(Event event, Stream stream) override;
  bool reached(Event event) override;
  void wait(Stream stream, Event event) override;
  void synchronize() override;
  bool capturing(Stream stream) override;
  Address allocateAsync(size_t bytes, Stream stream) override;
  bool freeAsync(Address address, Stream stream) override;
  size_t poolBytes() override;
  size_t poolPeakBytes() override;
  void trimPool() override;
  size_t graphBytes() override;
  void trimGraphs() override;

  // An event can be recorded only on a stream of its own device, and every device's default stream has the
  // same handle. So another device's stream is named by a local one, which catches up with it at each
  // record().
  Stream relayFor(int device, cudaStream_t stream);

  // Sharing. A page's ticket is good until the page is released, and a pool's for good.
  Ticket exportPage(PageHandle page);
  PageHandle importPage(Ticket ticket);
  Ticket exportPool();
  cudaMemPool_t importPool(Ticket ticket);

 private:
  struct Relayed {
    int device;
    cudaStream_t stream;
    Event event;  // of that device
  };

  int attribute(CUdevice_attribute which) const;
  CUmemAllocationProp pageProperties();
  cudaMemPool_t pool();
  void openPool(cudaMemPool_t pool, int device);

  int index_;
  Options options_;
  std::vector<int> peers_;
  std::optional<CUmemAllocationProp> pageProperties_;
  std::map<Stream, Relayed> relays_;
  std::map<PageHandle, Ticket> exportedPages_;
  cudaMemPool_t pool_ = nullptr;
  std::optional<Ticket> exportedPool_;
};

}  // namespace shardwright::allocator
