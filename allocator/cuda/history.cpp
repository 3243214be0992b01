#include "allocator/cuda/history.h"

#include "allocator/cuda/cuda_device.h"

namespace shardwright::allocator {
namespace {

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
                     PoolId pool, const Context& context, const std::string& metadata, bool tracked) {
  const TraceEntry entry(action, device, extent.begin, extent.size, toCuda(stream), pool,
                         c10::getApproximateTime(),
                         when_ >= RecordContext::ALLOC ? stackOf(context) : nullptr,
                         compileContexts.empty() ? "N/A" : compileContexts.back(), metadata);
  std::unique_lock lock(mutex_);
  if (enabled_ && std::ranges::count(skipped_, action) == 0) {
    events_.resize(std::max<size_t>(events_.size(), device + 1));
    events_[device].push_back(entry);
    keepLatest(events_[device], capacity_);
  }
  if (!tracked) return;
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

}  // namespace shardwright::allocator
