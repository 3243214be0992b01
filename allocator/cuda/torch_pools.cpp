// MemPool, CUDA graphs, and the checkpoints of torch.compile's graph trees.
#include <c10/cuda/CUDAFunctions.h>

#include "allocator/cuda/torch_allocator.h"

namespace shardwright::allocator {
namespace {

// A capture's number holds its device in the low bits.
constexpr unsigned kDeviceBits = 8;

// The allocator that a user passed to MemPool.
class UserSource final : public SegmentSource {
 public:
  UserSource(std::shared_ptr<torch_api::CUDAAllocator> user, int device)
      : user_(std::move(user)), device_(device) {}

  Address allocateSegment(size_t bytes) override {
    const DriverScope scope(device_);
    const Address segment = toAddress(user_->raw_alloc(bytes));
    if (segment == 0) cudaGetLastError();
    return segment;
  }
  void freeSegment(Address segment) override {
    const DriverScope scope(device_);
    user_->raw_delete(toPointer(segment));
  }

 private:
  std::shared_ptr<torch_api::CUDAAllocator> user_;
  int device_;
};

struct Checkpoint final : torch_api::AllocatorState {
  PoolId pool;
  std::vector<SavedBlock> blocks;
};

}  // namespace

void TorchAllocator::createOrIncrefPool(DeviceIndex device, c10::MempoolId_t pool,
                                        std::shared_ptr<CUDAAllocator> source) {
  const bool isUsers = source && source.get() != this;
  guarded([&] {
    gpu(device).allocator.retainPool(pool, isUsers ? std::make_shared<UserSource>(source, device) : nullptr);
  });
}

void TorchAllocator::beginAllocateToPool(DeviceIndex device, c10::MempoolId_t pool,
                                         std::function<bool(cudaStream_t)> filter) {
  const auto accepts = [filter = std::move(filter)](Stream stream) { return filter(toCuda(stream)); };
  guarded([&] {
    // CUDAGraph calls this just before it begins to capture the current stream.
    const uint64_t capture =
        gpu(device).allocator.beginRouting(pool, accepts, refOf(c10::cuda::getCurrentCUDAStream(device)));
    latestCapture = capture << kDeviceBits | static_cast<uint8_t>(device);
  });
}

size_t TorchAllocator::unfreedIn(uint64_t capture) {
  const size_t device = capture % (1U << kDeviceBits);
  Gpu* gpu = device < kMostDevices ? gpus_[device].load() : nullptr;
  return gpu ? gpu->allocator.unfreedIn(capture >> kDeviceBits) : 0;
}

void TorchAllocator::endAllocateToPool(DeviceIndex device, c10::MempoolId_t pool) {
  guarded([&] { gpu(device).allocator.endRouting(pool); });
}

void TorchAllocator::releasePool(DeviceIndex device, c10::MempoolId_t pool) {
  guarded([&] { gpu(device).allocator.releasePool(pool); });
}

int TorchAllocator::getPoolUseCount(DeviceIndex device, c10::MempoolId_t pool) {
  return guarded([&] { return gpu(device).allocator.poolUsers(pool); });
}

void TorchAllocator::setUseOnOOM(DeviceIndex device, c10::MempoolId_t pool, bool lends) {
  guarded([&] { gpu(device).allocator.setLendsOnOom(pool, lends); });
}

void TorchAllocator::setNoSplit(DeviceIndex device, c10::MempoolId_t pool) {
  guarded([&] { gpu(device).allocator.setNoSplit(pool); });
}

bool TorchAllocator::checkPoolLiveAllocations(DeviceIndex device, c10::MempoolId_t pool,
                                              const std::unordered_set<void*>& expected) {
  std::unordered_set<void*> live;
  for (const SegmentView& segment : guarded([&] { return gpu(device).allocator.snapshot(pool); })) {
    Address address = segment.extent.begin;
    for (const BlockView& block : segment.blocks) {
      if (block.state == BlockState::Live) live.insert(toPointer(address));
      address += block.size;
    }
  }
  return live == expected;
}

std::shared_ptr<torch_api::AllocatorState> TorchAllocator::getCheckpointState(DeviceIndex device,
                                                                              c10::MempoolId_t pool) {
  auto checkpoint = std::make_shared<Checkpoint>();
  checkpoint->pool = pool;
  checkpoint->blocks = guarded([&] { return gpu(device).allocator.checkpoint(pool); });
  return checkpoint;
}

torch_api::CheckpointDelta TorchAllocator::setCheckpointPoolState(
    DeviceIndex device, std::shared_ptr<torch_api::AllocatorState> state) {
  const auto* checkpoint = dynamic_cast<const Checkpoint*>(state.get());
  TORCH_CHECK(checkpoint, "[shardwright.allocator] the checkpoint was not made by this allocator");
  torch_api::CheckpointDelta delta;
  for (const Address address :
       guarded([&] { return gpu(device).allocator.restore(checkpoint->pool, checkpoint->blocks); })) {
    delta.ptrs_freed.push_back(toPointer(address));
  }
  for (const SavedBlock& block : checkpoint->blocks) {
    void* pointer = toPointer(block.extent.begin);
    delta.dataptrs_allocd.emplace_back(pointer, pointer, raw_deleter(), c10::Device(c10::kCUDA, device));
  }
  return delta;
}

}  // namespace shardwright::allocator
