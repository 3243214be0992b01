// Statistics, snapshots and history, in PyTorch's types.
#include <c10/cuda/CUDAFunctions.h>

#include "allocator/cuda/torch_allocator.h"

namespace shardwright::allocator {
namespace {

c10::CachingAllocator::Stat statOf(const Counter& counter) {
  return {counter.current, counter.peak, counter.totalAdded(), counter.totalRemoved()};
}

c10::CachingAllocator::StatArray statOf(const Stats& stats, Counter Counters::* field) {
  return {statOf(stats.all.*field), statOf(stats.small.*field), statOf(stats.large.*field)};
}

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

c10::DeviceIndex indexOf(const Gpu& gpu) { return static_cast<c10::DeviceIndex>(gpu.device.index()); }

}  // namespace

torch_api::DeviceStats TorchAllocator::getDeviceStats(DeviceIndex device) {
  Gpu* gpu = usedGpu(device);
  return toTorch(gpu ? guarded([&] { return gpu->allocator.stats(); }) : Stats{});
}

void TorchAllocator::resetAccumulatedStats(DeviceIndex device) {
  if (Gpu* gpu = usedGpu(device)) guarded([&] { gpu->allocator.resetTotals(); });
}

void TorchAllocator::resetPeakStats(DeviceIndex device) {
  if (Gpu* gpu = usedGpu(device)) guarded([&] { gpu->allocator.resetPeaks(); });
}

std::vector<torch_api::StreamSegmentSize> TorchAllocator::getExpandableSegmentSizes(DeviceIndex device) {
  std::map<std::pair<Stream, bool>, size_t> totals;
  if (Gpu* gpu = usedGpu(device)) {
    for (const SegmentView& segment : guarded([&] { return gpu->allocator.snapshot(); })) {
      if (segment.growing) totals[{segment.stream, segment.small}] += segment.extent.size;
    }
  }
  std::vector<torch_api::StreamSegmentSize> sizes;
  sizes.reserve(totals.size());
  for (const auto& [key, total] : totals) sizes.emplace_back(toCuda(key.first), key.second, total);
  return sizes;
}

torch_api::SnapshotInfo TorchAllocator::snapshot(c10::MempoolId_t pool, bool withTraces) {
  torch_api::SnapshotInfo result;
  result.config_metadata = describeConfig(options_.mode == Mode::Caching && options_.virtualMemory);
  if (withTraces) result.device_traces.resize(deviceCount_);
  for (Gpu* gpu : usedGpus()) {
    // Under one lock: readers unwind the events from the segments, so the two must agree.
    gpu->allocator.locked([&] {
      const auto only = pool == kDefaultPool ? std::nullopt : std::optional(pool);
      size_t active = 0;
      for (const SegmentView& segment : guarded([&] { return gpu->allocator.snapshot(only); })) {
        active += result.segments.emplace_back(toTorch(segment, indexOf(*gpu))).active_size;
      }
      history_.record(indexOf(*gpu), TraceEntry::SNAPSHOT, {0, active}, 0, pool, nullptr);
      if (withTraces) result.device_traces[indexOf(*gpu)] = history_.events(indexOf(*gpu));
    });
  }
  if (withTraces) result.external_annotations = history_.annotations();
  return result;
}

// With no listener, the policy does not even assemble its events.
void TorchAllocator::connectHistory(Gpu& gpu) {
  if (!history_.wantsEvents()) return gpu.allocator.listen(nullptr);
  gpu.allocator.listen([this, device = indexOf(gpu)](const Happening& event) {
    // NCCL's tracker registers each private segment, which fails where there is no memory yet.
    history_.record(device, toTorch(event.action), event.extent, event.stream, event.pool, event.context,
                    History::userMetadata, !event.inGraph);
  });
}

void TorchAllocator::recordHistory(bool enabled, torch_api::CreateContextFn recorder, size_t capacity,
                                   RecordContext when, bool clear,
                                   const std::vector<std::string>& skippedActions) {
  const std::lock_guard lock(mutex_);
  history_.configure(enabled, recorder, capacity, when, clear, skippedActions);
  for (Gpu* gpu : usedGpus()) connectHistory(*gpu);
}

void TorchAllocator::attachAllocatorTraceTracker(torch_api::AllocatorTraceTracker tracker) {
  const std::lock_guard lock(mutex_);
  history_.addTracker(std::move(tracker));
  for (Gpu* gpu : usedGpus()) connectHistory(*gpu);
}

void TorchAllocator::recordAnnotation(const std::vector<std::pair<std::string, std::string>>& metadata) {
  if (history_.enabled()) history_.annotate(c10::cuda::current_device(), metadata);
}

void TorchAllocator::pushCompileContext(std::string& context) { History::compileContexts.push_back(context); }

void TorchAllocator::popCompileContext() {
  if (!History::compileContexts.empty()) History::compileContexts.pop_back();
}

#if SW_TORCH_SINCE(12)
std::shared_ptr<c10::GatheredContext> TorchAllocator::getContextForPointer(const void* pointer) {
  for (Gpu* gpu : usedGpus()) {
    if (const std::optional<SegmentView> block = gpu->allocator.describe(toAddress(pointer))) {
      return stackOf(block->blocks.front().context);
    }
  }
  return nullptr;
}
#endif

#if SW_TORCH_SINCE(14)
void TorchAllocator::annotateMemory(const void* pointer, const std::string& metadata) {
  Gpu& gpu = *backingOf(const_cast<void*>(pointer)).first;
  const Context context = history_.gather(RecordContext::ALLOC);
  if (const std::optional<SegmentView> block = gpu.allocator.describe(toAddress(pointer))) {
    history_.record(indexOf(gpu), TraceEntry::ANNOTATE,
                    {block->extent.begin, block->blocks.front().requested}, block->stream, block->pool,
                    context, metadata);
  }
}
#endif

}  // namespace shardwright::allocator
