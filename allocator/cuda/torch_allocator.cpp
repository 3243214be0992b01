// Allocation, devices, and sharing.
#include "allocator/cuda/torch_allocator.h"

#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/util/env.h>

#include "support/text.h"

namespace shardwright::allocator {
namespace {

std::atomic<TorchAllocator*> theAllocator = nullptr;

void deleteBlock(void* pointer) { theAllocator.load(std::memory_order_relaxed)->raw_delete(pointer); }

// Lets PyTorch drop the shared tensors that other processes have finished with.
void runFreeCallbacks() {
  auto* registry = c10::FreeCudaMemoryCallbacksRegistry();
  for (const std::string& name : registry->Keys()) registry->Create(name)->Execute();
}

size_t limitFor(double fraction, size_t total) {
  return fraction >= 1 ? std::numeric_limits<size_t>::max()
                       : static_cast<size_t>(fraction * static_cast<double>(total));
}

}  // namespace

TorchAllocator::TorchAllocator(const Options& options, torch_api::CUDAAllocator& native)
    : options_(options),
      native_(native),
      caches_(native.isEnabled() &&
              !c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING").value_or(false)) {}

void TorchAllocator::install() {
  // PyTorch reads its settings on first use, and checks any `backend` in them against the current allocator.
  torch_api::CUDAAllocatorConfig::instance();
  theAllocator = this;
  torch_api::allocator = this;
  // A priority below that of PyTorch's own allocator, which differs between releases, would be ignored.
  c10::SetAllocator(c10::kCUDA, this, std::numeric_limits<uint8_t>::max());
}

TorchAllocator* TorchAllocator::installed() {
  TorchAllocator* ours = theAllocator;
  return torch_api::get() == ours ? ours : nullptr;
}

void TorchAllocator::init(int deviceCount) {
  deviceCount_ = std::clamp<int>(deviceCount, deviceCount_, kMostDevices);
}

Gpu* TorchAllocator::usedGpu(DeviceIndex device) const {
  TORCH_CHECK(device >= 0 && device < deviceCount_, "[shardwright.allocator] there is no device ",
              int{device}, " among the ", deviceCount_.load(),
              " that CUDA has started; call torch.cuda.init() first");
  return gpus_[device].load(std::memory_order_acquire);
}

Gpu& TorchAllocator::gpu(DeviceIndex device) {
  if (Gpu* used = usedGpu(device)) return *used;
  const double fraction = getMemoryFraction(device);
  const std::lock_guard lock(mutex_);
  if (!gpus_[device]) {
    auto gpu = std::make_unique<Gpu>(device, options_, runFreeCallbacks);
    gpu->allocator.setLimit(limitFor(fraction, gpu->device.memory().total));
    connectHistory(*gpu);
    gpus_[device] = gpu.release();
  }
  return *gpus_[device];
}

std::vector<Gpu*> TorchAllocator::usedGpus() const {
  std::vector<Gpu*> used;
  for (int device = 0; device < deviceCount_; device++) {
    if (Gpu* gpu = gpus_[device]) used.push_back(gpu);
  }
  return used;
}

// PyTorch never destroys its own streams. Their ids are 0 or odd; an external stream's id is its address.
StreamRef TorchAllocator::refOf(c10::cuda::CUDAStream stream) {
  return {toAddress(stream.stream()), stream.id() == 0 || stream.id() % 2 != 0};
}

c10::DataPtr TorchAllocator::allocate(size_t bytes) {
  const DeviceIndex device = c10::cuda::current_device();
  void* pointer =
      bytes == 0 ? nullptr : allocateOn(device, bytes, refOf(c10::cuda::getCurrentCUDAStream(device)));
  return {pointer, pointer, deleteBlock, {c10::kCUDA, device}};
}

void* TorchAllocator::raw_alloc_with_stream(size_t bytes, cudaStream_t stream) {
  return bytes == 0 ? nullptr : allocateOn(c10::cuda::current_device(), bytes, {toAddress(stream), false});
}

c10::DeleterFnPtr TorchAllocator::raw_deleter() const { return deleteBlock; }

void* TorchAllocator::allocateOn(DeviceIndex device, size_t bytes, StreamRef stream) {
  return guarded([&] {
    try {
      if (!caches_.load(std::memory_order_relaxed)) return allocateUncached(device, bytes);
      return announce(device,
                      gpu(device).allocator.allocate(bytes, stream, history_.gather(RecordContext::STATE)));
    } catch (const OutOfMemory& error) {
      raiseOutOfMemory(device, bytes, stream.handle, error);
    }
  });
}

void* TorchAllocator::announce(DeviceIndex device, const Receipt& receipt) {
  void* pointer = toPointer(receipt.address);
  c10::reportMemoryUsageToProfiler(pointer, static_cast<int64_t>(receipt.size), receipt.live,
                                   receipt.reserved, {c10::kCUDA, device});
  if (const auto* sanitizer = c10::impl::GPUTrace::get_trace()) {
    (*sanitizer)->trace_gpu_memory_allocation(c10::kCUDA, receipt.address);
  }
  return pointer;
}

// For memory checkers, which need each tensor to be an allocation of the driver's.
void* TorchAllocator::allocateUncached(DeviceIndex device, size_t bytes) {
  CudaDevice driver(device, options_);
  const Address address = driver.allocateSegment(bytes);
  if (address == 0) {
    throw OutOfMemory(
        "Tried to allocate " + support::formatBytes(bytes) + " with caching disabled. Try a smaller batch.",
        driver.memory());
  }
  const std::lock_guard lock(mutex_);
  uncached_[address] = device;
  return toPointer(address);
}

void TorchAllocator::raiseOutOfMemory(DeviceIndex device, size_t bytes, Stream stream,
                                      const OutOfMemory& error) {
  const Stats stats = gpu(device).allocator.stats();
  history_.record(device, TraceEntry::OOM, {error.memory.free, bytes}, stream, kDefaultPool,
                  history_.gather(RecordContext::STATE));
  c10::reportOutOfMemoryToProfiler(static_cast<int64_t>(bytes), stats.live(), stats.reserved(),
                                   {c10::kCUDA, device});
  const size_t allowed =
      std::min(error.memory.total, limitFor(getMemoryFraction(device), error.memory.total));
  std::unique_lock lock(mutex_);
  const std::vector<torch_api::OutOfMemoryObserver> observers = observers_;
  lock.unlock();  // an observer usually takes a snapshot
  for (const auto& observer : observers) observer(device, bytes, allowed, error.memory.free);
  // Libraries that retry with a smaller batch look for the first sentence.
  TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. [shardwright.allocator] GPU ", int{device},
                   ": ", error.what());
}

void TorchAllocator::raw_delete(void* pointer) {
  if (!pointer) return;
  if (const auto* sanitizer = c10::impl::GPUTrace::get_trace()) {
    (*sanitizer)->trace_gpu_memory_deallocation(c10::kCUDA, toAddress(pointer));
  }
  // The deleter is told no device. A thread nearly always frees on the one where it freed last.
  thread_local int likelyDevice = 0;
  const Context context = history_.gather(RecordContext::ALL);
  const int count = deviceCount_.load(std::memory_order_relaxed);
  for (int tried = 0, device = likelyDevice; tried < count; tried++, device = (device + 1) % count) {
    Gpu* gpu = gpus_[device].load(std::memory_order_acquire);
    const Receipt receipt = gpu ? gpu->allocator.free(toAddress(pointer), context) : Receipt{};
    if (receipt.size == 0) continue;
    if (tried != 0) likelyDevice = device;
    return c10::reportMemoryUsageToProfiler(pointer, -static_cast<int64_t>(receipt.size), receipt.live,
                                            receipt.reserved, {c10::kCUDA, static_cast<DeviceIndex>(device)});
  }
  std::unique_lock lock(mutex_);
  const auto uncached = uncached_.extract(toAddress(pointer));
  lock.unlock();
  TORCH_CHECK(uncached, "[shardwright.allocator] invalid device pointer: ", pointer,
              " was not allocated here, or has been freed already");
  guarded([&] { CudaDevice(uncached.mapped(), options_).freeSegment(uncached.key()); });
}

void TorchAllocator::recordStream(const c10::DataPtr& pointer, c10::cuda::CUDAStream stream) {
  const c10::Device owner = pointer.device();
  if (!pointer.get() || !owner.is_cuda() || owner.index() < 0 || owner.index() >= deviceCount_) return;
  Gpu* gpu = usedGpu(owner.index());
  if (!gpu) return;
  StreamRef user = refOf(stream);
  if (stream.device_index() != owner.index()) {
    const auto relay = [&] { return gpu->device.relayFor(stream.device_index(), stream.stream()); };
    user.handle = guarded([&] { return gpu->allocator.locked(relay); });
  }
  gpu->allocator.recordStream(toAddress(pointer.get()), user);
}

void TorchAllocator::copy_data(void* to, const void* from, size_t bytes) const {
  C10_CUDA_CHECK(
      cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, c10::cuda::getCurrentCUDAStream()));
}

#if SW_TORCH_SINCE(13)
c10::DataPtr TorchAllocator::allocateWithAddress(size_t bytes, void* address) {
  if (bytes == 0) return allocate(0);
  const DeviceIndex device = c10::cuda::current_device();
  const StreamRef stream = refOf(c10::cuda::getCurrentCUDAStream(device));
  const Context context = history_.gather(RecordContext::STATE);
  announce(device, guarded([&] {
             return gpu(device).allocator.allocateAt(toAddress(address), bytes, stream, context);
           }));
  return {address, address, deleteBlock, {c10::kCUDA, device}};
}
#endif

void TorchAllocator::emptyCache(c10::MempoolId_t pool) {
  for (Gpu* gpu : usedGpus()) guarded([&] { gpu->allocator.emptyCache(pool); });
}

double TorchAllocator::getMemoryFraction(DeviceIndex device) {
  usedGpu(device);
  const std::lock_guard lock(mutex_);
  const auto set = fractions_.find(device);
  return set != fractions_.end() ? set->second
                                 : torch_api::CUDAAllocatorConfig::per_process_memory_fraction();
}

void TorchAllocator::setMemoryFraction(double fraction, DeviceIndex device) {
  TORCH_CHECK(fraction >= 0 && fraction <= 1,
              "[shardwright.allocator] the memory fraction must be from 0 to 1, not ", fraction);
  guarded([&] {
    Gpu& target = gpu(device);
    const std::lock_guard lock(mutex_);
    target.allocator.locked(
        [&] { target.allocator.setLimit(limitFor(fraction, target.device.memory().total)); });
    fractions_[device] = fraction;
  });
}

// cuDNN sizes its workspace by this.
void TorchAllocator::cacheInfo(DeviceIndex device, size_t* largest) {
  guarded([&] {
    Gpu& target = gpu(device);
    if (*largest == 0) *largest = target.allocator.locked([&] { return target.device.memory().free; });
    *largest = std::max(*largest, target.allocator.largestFree());
  });
}

void TorchAllocator::attachOutOfMemoryObserver(torch_api::OutOfMemoryObserver observer) {
  const std::lock_guard lock(mutex_);
  observers_.push_back(std::move(observer));
}

void TorchAllocator::enablePeerAccess(DeviceIndex device, DeviceIndex owner) {
  guarded([&] {
    gpu(owner).allocator.addPeer(device);
    importer_.regrant(gpu(owner));
  });
}

cudaError_t TorchAllocator::memcpyAsync(void* to, int toDevice, const void* from, int fromDevice,
                                        size_t bytes, cudaStream_t stream, bool peersEnabled) {
  // Without peer access, mapped pages and pools can be copied between devices only by the second call.
  if (peersEnabled || toDevice == fromDevice)
    return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
  return cudaMemcpyPeerAsync(to, toDevice, from, fromDevice, bytes, stream);
}

std::pair<Gpu*, Backing> TorchAllocator::backingOf(void* pointer) {
  for (Gpu* gpu : usedGpus()) {
    if (std::optional<Backing> backing = gpu->allocator.backing(toAddress(pointer)))
      return {gpu, std::move(*backing)};
  }
  TORCH_CHECK(false, "[shardwright.allocator] invalid device pointer: no live allocation begins at ", pointer,
              "; to share a tensor that came from elsewhere, share a clone");
}

void* TorchAllocator::getBaseAllocation(void* pointer, size_t* size) {
  const Extent base = backingOf(pointer).second.extent;
  if (size) *size = base.size;
  return toPointer(base.begin);
}

torch_api::ShareableHandle TorchAllocator::shareIpcHandle(void* pointer) {
  const std::pair<Gpu*, Backing> found = backingOf(pointer);
  return {static_cast<ptrdiff_t>(toAddress(pointer) - found.second.extent.begin),
          guarded([&] { return exportHandle(*found.first, found.second, options_); })};
}

std::shared_ptr<void> TorchAllocator::getIpcDevPtr(std::string handle) {
  if (!isOwnHandle(handle)) return native_.getIpcDevPtr(std::move(handle));
  return guarded([&] { return importer_.open(gpu(c10::cuda::current_device()), handle); });
}

}  // namespace shardwright::allocator
