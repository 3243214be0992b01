#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <torch/headeronly/version.h>

#include <atomic>
#include <deque>
#include <mutex>

#include "allocator/ledger.h"

#define SW_TORCH_SINCE(minor) (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= (minor))

namespace shardwright::allocator {

namespace torch_api = c10::cuda::CUDACachingAllocator;
using Annotation = c10::CachingDeviceAllocator::AnnotationEntry;
using torch_api::RecordContext;
using torch_api::TraceEntry;

inline std::shared_ptr<c10::GatheredContext> stackOf(const Context& context) {
  return std::static_pointer_cast<c10::GatheredContext>(context);
}

// What torch.cuda.memory._record_memory_history asks for. Thread-safe.
class History {
 public:
  void configure(bool enabled, torch_api::CreateContextFn recorder, size_t capacity, RecordContext when,
                 bool clear, const std::vector<std::string>& skippedActions);
  void addTracker(torch_api::AllocatorTraceTracker tracker);
  bool enabled() const { return enabled_; }
  bool wantsEvents();

  // The caller's stack, if it is wanted at `level`. This may take Python's lock, so hold no other.
  Context gather(RecordContext level) const {
    if (when_.load(std::memory_order_relaxed) < level) return nullptr;
    const torch_api::CreateContextFn recorder = recorder_;
    return recorder ? recorder() : nullptr;
  }

  // An event that is not `tracked` enters the history, but no tracker hears of it.
  void record(c10::DeviceIndex device, TraceEntry::Action action, Extent extent, Stream stream, PoolId pool,
              const Context& context, const std::string& metadata = userMetadata, bool tracked = true);
  void annotate(c10::DeviceIndex device, const std::vector<std::pair<std::string, std::string>>& metadata);
  std::vector<TraceEntry> events(c10::DeviceIndex device);
  std::vector<Annotation> annotations();

  static inline thread_local std::string userMetadata;
  static inline thread_local std::vector<std::string> compileContexts;

 private:
  using Trackers = std::vector<torch_api::AllocatorTraceTracker>;

  std::atomic<bool> enabled_ = false;
  std::atomic<RecordContext> when_ = RecordContext::NEVER;
  std::atomic<torch_api::CreateContextFn> recorder_ = nullptr;
  std::mutex mutex_;
  size_t capacity_ = 1;
  std::vector<TraceEntry::Action> skipped_;
  std::deque<std::deque<TraceEntry>> events_;  // by device
  std::deque<Annotation> annotations_;
  std::shared_ptr<const Trackers> trackers_ = std::make_shared<Trackers>();
  c10::ApproximateClockToUnixTimeConverter clock_;
};

}  // namespace shardwright::allocator
