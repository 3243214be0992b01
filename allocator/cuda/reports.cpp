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

std::shared_ptr<c10::GatheredContext> stackOf(const Context& context) {
  return std::static_pointer_cast<c10::GatheredContext>(context);
}

template <typename Entry>
void keepLatest(std::deque<Entry>& entries, size_t capacity) {
  while (entries.size() > capacity) entries.pop_front();
}

template <typename Entry>
std::vector<Entry> inMicroseconds(const std::deque<Entry>& entries,
                                  c10::ApproximateClockToUnixTimeConverter& clock) {
  if (entries.empty()) return {};  // calibrating the clock takes a while
  std::vector<Entry> result(entries.begin(), entries.end());
  const auto toNanoseconds = clock.makeConverter();
  for (Entry& entry : result) entry.time_.t_ = toNanoseconds(entry.time_.approx_t_) / 1000;
  return result;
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

void History::configure(bool enabled, torch_api::CreateContextFn recorder, size_t capacity,
                        RecordContext when, bool clear, const std::vector<std::string>& skippedActions) {
  std::vector<TraceEntry::Action> skipped;
  skipped.reserve(skippedActions.size());
  for (const std::string& name : skippedActions) {
    skipped.push_back(c10::CachingDeviceAllocator::parseTraceEntryAction(name));
  }
  const std::lock_guard lock(mutex_);
  skipped_ = std::move(skipped);
  capacity_ = std::max<size_t>(capacity, 1);
  recorder_ = enabled ? recorder : nullptr;
  when_ = enabled ? when : RecordContext::NEVER;
  enabled_ = enabled;
  if (clear || !enabled) {
    events_.clear();
    annotations_.clear();
  }
}

void History::addTracker(torch_api::AllocatorTraceTracker tracker) {
  const std::lock_guard lock(mutex_);
  auto trackers = std::make_shared<Trackers>(*trackers_);
  trackers->push_back(std::move(tracker));
  trackers_ = std::move(trackers);
}

bool History::wantsEvents() {
  const std::lock_guard lock(mutex_);
  return enabled_ || !trackers_->empty();
}

void History::record(c10::DeviceIndex device, TraceEntry::Action action, Extent extent, Stream stream,
                     PoolId pool, const Context& context, const std::string& metadata) {
  const TraceEntry entry(action, device, extent.begin, extent.size, toCuda(stream), pool,
                         c10::getApproximateTime(),
                         when_ >= RecordContext::ALLOC ? stackOf(context) : nullptr,
                         compileContexts().empty() ? "N/A" : compileContexts().back(), metadata);
  std::unique_lock lock(mutex_);
  if (enabled_ && std::ranges::count(skipped_, action) == 0) {
    events_.resize(std::max<size_t>(events_.size(), device + 1));
    events_[device].push_back(entry);
    keepLatest(events_[device], capacity_);
  }
  const std::shared_ptr<const Trackers> trackers = trackers_;
  lock.unlock();
  for (const auto& tracker : *trackers) {
    try {
      tracker(entry);
    } catch (const std::exception& error) {  // the allocator is midway through a change
      TORCH_WARN("[shardwright.allocator] a trace tracker failed: ", error.what());
    }
  }
}

void History::annotate(c10::DeviceIndex device,
                       const std::vector<std::pair<std::string, std::string>>& metadata) {
  const std::lock_guard lock(mutex_);
  auto& annotation = annotations_.emplace_back(device, c10::getApproximateTime());
  for (const auto& [name, value] : metadata) annotation.recordUserMetadata(name, value);
  keepLatest(annotations_, capacity_);
}

std::vector<TraceEntry> History::events(c10::DeviceIndex device) {
  const std::lock_guard lock(mutex_);
  return device < events_.size() ? inMicroseconds(events_[device], clock_) : std::vector<TraceEntry>();
}

std::vector<Annotation> History::annotations() {
  const std::lock_guard lock(mutex_);
  return inMicroseconds(annotations_, clock_);
}

std::string& History::userMetadata() {
  thread_local std::string metadata;
  return metadata;
}

std::vector<std::string>& History::compileContexts() {
  thread_local std::vector<std::string> contexts;
  return contexts;
}

}  // namespace shardwright::allocator
