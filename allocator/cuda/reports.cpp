#include "allocator/cuda/reports.h"

#include "allocator/cuda/cuda_device.h"

namespace shardwright::allocator {
namespace {

c10::CachingAllocator::Stat statOf(const Counter& counter) {
  return {counter.current, counter.peak, counter.totalAdded(), counter.totalRemoved()};
}

c10::CachingAllocator::StatArray statOf(const Stats& stats, Counter Counters::* field) {
  return {statOf(stats.all.*field), statOf(stats.small.*field), statOf(stats.large.*field)};
}

}  // namespace

torch_api::DeviceStats toTorch(const Stats& stats) {
  torch_api::DeviceStats result;
  result.allocation = statOf(stats, &Counters::liveBlocks);
  result.allocated_bytes = statOf(stats, &Counters::liveBytes);
  result.requested_bytes = statOf(stats, &Counters::requestedBytes);
  result.active = statOf(stats, &Counters::activeBlocks);
  result.active_bytes = statOf(stats, &Counters::activeBytes);
  result.segment = statOf(stats, &Counters::segments);
  result.reserved_bytes = statOf(stats, &Counters::reservedBytes);
#if SW_TORCH_SINCE(13)
  for (const auto& [id, pool] : stats.privatePools) {
    result.reserved_bytes_by_private_pools[id] = {statOf(pool.all), statOf(pool.small), statOf(pool.large)};
  }
#endif
  result.num_alloc_retries = stats.tallies.retries;
  result.num_ooms = stats.tallies.outOfMemory;
  result.num_sync_all_streams = stats.tallies.synchronizations;
  result.num_device_alloc = stats.tallies.deviceAllocations;
  result.num_device_free = stats.tallies.deviceFrees;
  result.max_split_size = -1;  // no limit
  return result;
}

torch_api::SegmentInfo toTorch(const SegmentView& segment, c10::DeviceIndex device) {
  torch_api::SegmentInfo result;
  result.device = device;
  result.registration_counter = segment.serial;
  result.address = segment.extent.begin;
  result.total_size = segment.extent.size;
  result.stream = toCuda(segment.stream);
  result.is_large = !segment.small;
  result.is_expandable = segment.growing;
  result.owner_private_pool_id = segment.pool;
  for (const BlockView& block : segment.blocks) {
    auto& info = result.blocks.emplace_back();
    info.size = block.size;
    info.requested_size = block.requested;
    info.allocated = block.state == BlockState::Live;
    info.active = block.state != BlockState::Free;
    info.context_when_allocated = stackOf(block.context);
    result.requested_size += block.requested;
    result.allocated_size += info.allocated ? block.size : 0;
    result.active_size += info.active ? block.size : 0;
  }
  return result;
}

TraceEntry::Action toTorch(Action action) {
  switch (action) {
    case Action::Allocate:
      return TraceEntry::ALLOC;
    case Action::FreeRequested:
      return TraceEntry::FREE_REQUESTED;
    case Action::FreeCompleted:
      return TraceEntry::FREE_COMPLETED;
    case Action::SegmentAllocate:
      return TraceEntry::SEGMENT_ALLOC;
    case Action::SegmentFree:
      return TraceEntry::SEGMENT_FREE;
    case Action::Map:
      return TraceEntry::SEGMENT_MAP;
    case Action::Unmap:
      break;
  }
  return TraceEntry::SEGMENT_UNMAP;
}

torch_api::AllocatorConfigInfo describeConfig(bool growingRanges) {
  using Config = torch_api::CUDAAllocatorConfig;
  torch_api::AllocatorConfigInfo config{};
  config.max_split_size = std::numeric_limits<size_t>::max();
  config.expandable_segments = growingRanges;
  config.pinned_num_register_threads = Config::pinned_num_register_threads();
  config.pinned_use_host_register = Config::pinned_use_cuda_host_register();
  return config;
}

}  // namespace shardwright::allocator
