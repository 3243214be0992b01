// PyTorch's allocator interface over the policy. Its virtual functions differ from release to release.
#pragma once

#include "allocator/cuda/history.h"
#include "allocator/cuda/ipc.h"

namespace shardwright::allocator {

// Once installed, it is never destroyed: tensors are freed until the process ends.
class TorchAllocator final : public torch_api::CUDAAllocator {
 public:
  using DeviceIndex = c10::DeviceIndex;

  // `native` is the allocator that this one replaces. It goes on opening its own kind of IPC handle.
  TorchAllocator(const Options& options, torch_api::CUDAAllocator& native);

  void install();
  static TorchAllocator* installed();
  const Options& options() const { return options_; }
  torch_api::CUDAAllocator& native() const { return native_; }

  // The capture that this thread began last, and how many allocations such a capture left unfreed.
  static inline thread_local uint64_t latestCapture = 0;
  size_t unfreedIn(uint64_t capture);

  std::string name() override { return options_.mode == Mode::Async ? "shardwright_async" : "shardwright"; }
  void init(int deviceCount) override;
  bool initialized() override { return deviceCount_ != 0; }
  void enable(bool value) override { caches_ = value; }
  bool isEnabled() const override { return caches_; }

  c10::DataPtr allocate(size_t bytes) override;
  void* raw_alloc(size_t bytes) override { return allocate(bytes).release_context(); }
  void* raw_alloc_with_stream(size_t bytes, cudaStream_t stream) override;
  void raw_delete(void* pointer) override;
  c10::DeleterFnPtr raw_deleter() const override;
  using CUDAAllocator::recordStream;
  void recordStream(const c10::DataPtr& pointer, c10::cuda::CUDAStream stream) override;
  void copy_data(void* to, const void* from, size_t bytes) const override;

  void emptyCache(c10::MempoolId_t pool) override;
  double getMemoryFraction(DeviceIndex device) override;
  void setMemoryFraction(double fraction, DeviceIndex device) override;
  void cacheInfo(DeviceIndex device, size_t* largest) override;
  void attachOutOfMemoryObserver(torch_api::OutOfMemoryObserver observer) override;

  void enablePeerAccess(DeviceIndex device, DeviceIndex owner) override;
  cudaError_t memcpyAsync(void* to, int toDevice, const void* from, int fromDevice, size_t bytes,
                          cudaStream_t stream, bool peersEnabled) override;
  void* getBaseAllocation(void* pointer, size_t* size) override;
  torch_api::ShareableHandle shareIpcHandle(void* pointer) override;
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override;

  // Private pools: torch_pools.cpp.
  void createOrIncrefPool(DeviceIndex device, c10::MempoolId_t pool,
                          std::shared_ptr<CUDAAllocator> source) override;
  void beginAllocateToPool(DeviceIndex device, c10::MempoolId_t pool,
                           std::function<bool(cudaStream_t)> filter) override;
  void endAllocateToPool(DeviceIndex device, c10::MempoolId_t pool) override;
  void releasePool(DeviceIndex device, c10::MempoolId_t pool) override;
  int getPoolUseCount(DeviceIndex device, c10::MempoolId_t pool) override;
  void setUseOnOOM(DeviceIndex device, c10::MempoolId_t pool, bool lends) override;
  void setNoSplit(DeviceIndex device, c10::MempoolId_t pool) override;
  bool checkPoolLiveAllocations(DeviceIndex device, c10::MempoolId_t pool,
                                const std::unordered_set<void*>& expected) override;
  std::shared_ptr<torch_api::AllocatorState> getCheckpointState(DeviceIndex device,
                                                                c10::MempoolId_t pool) override;
  torch_api::CheckpointDelta setCheckpointPoolState(
      DeviceIndex device, std::shared_ptr<torch_api::AllocatorState> state) override;

  // Statistics and history: torch_reports.cpp.
  torch_api::DeviceStats getDeviceStats(DeviceIndex device) override;
  void resetAccumulatedStats(DeviceIndex device) override;
  void resetPeakStats(DeviceIndex device) override;
  std::vector<torch_api::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex device) override;
  torch_api::SnapshotInfo snapshot(c10::MempoolId_t pool, bool withTraces) override;
  bool isHistoryEnabled() override { return history_.enabled(); }
  void recordHistory(bool enabled, torch_api::CreateContextFn recorder, size_t capacity, RecordContext when,
                     bool clear, const std::vector<std::string>& skippedActions) override;
  void attachAllocatorTraceTracker(torch_api::AllocatorTraceTracker tracker) override;
  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& metadata) override;
  void pushCompileContext(std::string& context) override;
  void popCompileContext() override;
  void setUserMetadata(const std::string& metadata) override { History::userMetadata = metadata; }
  std::string getUserMetadata() override { return History::userMetadata; }

#if SW_TORCH_SINCE(12)
  std::shared_ptr<c10::GatheredContext> getContextForPointer(const void* pointer) override;
  // Never called back: no request is rejected in advance.
  void attachOomRejectionObserver(torch_api::OomRejectionObserver) override {}
#endif
#if SW_TORCH_SINCE(13)
  c10::DataPtr allocateWithAddress(size_t bytes, void* address) override;
#endif
#if SW_TORCH_SINCE(14)
  bool supportsUserMetadata() override { return true; }
  void annotateMemory(const void* pointer, const std::string& metadata) override;
#endif

 private:
  static constexpr size_t kMostDevices = size_t{std::numeric_limits<DeviceIndex>::max()} + 1;

  // Turns the policy's exceptions into PyTorch's.
  template <typename Action>
  static auto guarded(const Action& action) {
    try {
      return action();
    } catch (const DeviceError& error) {
      TORCH_CHECK(false, "[shardwright.allocator] ", error.what());
    } catch (const std::invalid_argument& error) {
      TORCH_CHECK(false, "[shardwright.allocator] ", error.what());
    }
  }
  static StreamRef refOf(c10::cuda::CUDAStream stream);

  // A device's state is made on first use, since that creates a CUDA context on it.
  Gpu& gpu(DeviceIndex device);
  Gpu* usedGpu(DeviceIndex device) const;
  std::vector<Gpu*> usedGpus() const;
  std::pair<Gpu*, Backing> backingOf(void* pointer);
  void* allocateOn(DeviceIndex device, size_t bytes, StreamRef stream);
  void* allocateUncached(DeviceIndex device, size_t bytes);
  void* announce(DeviceIndex device, const Receipt& receipt);
  [[noreturn]] void raiseOutOfMemory(DeviceIndex device, size_t bytes, Stream stream,
                                     const OutOfMemory& error);
  void connectHistory(Gpu& gpu);

  const Options options_;
  torch_api::CUDAAllocator& native_;
  std::atomic<int> deviceCount_ = 0;
  std::atomic<bool> caches_;
  std::array<std::atomic<Gpu*>, kMostDevices> gpus_{};
  History history_;
  Importer importer_;

  std::mutex mutex_;  // for the rest; taken before any device's lock
  std::map<DeviceIndex, double> fractions_;
  std::vector<torch_api::OutOfMemoryObserver> observers_;
  std::map<Address, DeviceIndex> uncached_;
};

}  // namespace shardwright::allocator
