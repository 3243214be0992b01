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

void advance(SimulatedDevice& device, const Operation& operation, Stream stream, std::vector<Work>& marks) {
  using Kind = Operation::Kind;
  switch (operation.kind) {
    case Kind::Free:
      return;
    case Kind::Allocate:
    case Kind::RecordStream:
      return device.launch(stream);
    case Kind::Mark:
      device.launch(stream);
      marks[operation.id] = device.queued(stream);
      return;
    case Kind::Wait:
      return device.follow(stream, marks[operation.id]);
    case Kind::Done:
      return device.finish(marks[operation.id]);
    case Kind::Synchronize:
      return device.finishAll();
  }
}

Outcome replay(const Workload& workload, const Options& options, size_t capacity) {
  using Kind = Operation::Kind;
  SimulatedDevice device(capacity);
  DeviceAllocator allocator(device, options);
  std::vector<Address> blocks(workload.slots);
  std::vector<Work> marks(workload.marks);
  try {
    for (const Operation& operation : workload.operations) {
      if (operation.kind == Kind::Allocate) blocks[operation.id] = allocate(allocator, operation);
      if (operation.kind == Kind::Free) allocator.free(blocks[operation.id]);
      if (operation.kind == Kind::RecordStream)
        allocator.recordStream(blocks[operation.id], {operation.stream});
      advance(device, operation, operation.stream, marks);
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
