#include "allocator/replay/replay.h"

#include "allocator/device_allocator.h"

namespace shardwright::allocator {
namespace {

Address allocate(DeviceAllocator& allocator, const Operation& operation) {
  const StreamRef stream{operation.stream};
  if (operation.pool == 0) return allocator.allocate(operation.bytes, stream).address;
  const PoolId pool{0, operation.pool};
  allocator.beginRouting(pool, [](Stream) { return true; }, stream);
  const Address address = allocator.allocate(operation.bytes, stream).address;
  allocator.endRouting(pool);
  return address;
}

}  // namespace

Outcome replay(const Workload& workload, const Options& options, size_t capacity) {
  using Kind = Operation::Kind;
  SimulatedDevice device(capacity);
  DeviceAllocator allocator(device, options);
  std::vector<Address> blocks(workload.slots);
  std::vector<Work> marks(workload.marks);
  try {
    for (const Operation& operation : workload.operations) {
      switch (operation.kind) {
        case Kind::Allocate:
          blocks[operation.id] = allocate(allocator, operation);
          device.launch(operation.stream);
          break;
        case Kind::Free:
          allocator.free(blocks[operation.id]);
          break;
        case Kind::RecordStream:
          allocator.recordStream(blocks[operation.id], {operation.stream});
          device.launch(operation.stream);
          break;
        case Kind::Mark:
          device.launch(operation.stream);
          marks[operation.id] = device.queued(operation.stream);
          break;
        case Kind::Wait:
          device.follow(operation.stream, marks[operation.id]);
          break;
        case Kind::Done:
          device.finish(marks[operation.id]);
          break;
        case Kind::Synchronize:
          device.finishAll();
          break;
      }
    }
  } catch (const OutOfMemory& error) {
    return {device.usage(), error.what()};
  }
  return {device.usage(), std::nullopt};
}

size_t ampleCapacity(const Workload& workload) { return std::max(256 * kGiB, 4 * workload.peakLiveBytes); }

std::optional<size_t> leastCapacity(const Workload& workload, const Options& options) {
  const size_t step = std::max(workload.peakLiveBytes / 400, kMiB);
  for (size_t extra = step;; extra += std::max(step, extra / 8)) {
    const size_t capacity = workload.peakLiveBytes + extra;
    if (capacity > ampleCapacity(workload)) return std::nullopt;
    if (!replay(workload, options, capacity).outOfMemory) return capacity;
  }
}

}  // namespace shardwright::allocator
