// Counts the bytes of CPU tensors, as CUDA's allocator counts its own, so that a prediction can be checked.
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include <mutex>

#include "plugin/operators.h"

namespace shardwright {
namespace {

class CountingAllocator final : public c10::Allocator {
 public:
  // Never destroyed: tensors may outlive main().
  static CountingAllocator& installed() {
    static auto* const allocator = [] {
      auto* made = new CountingAllocator;
      c10::SetCPUAllocator(made, UINT8_MAX);
      return made;
    }();
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = inner_->raw_allocate(bytes);
    const std::lock_guard lock(mutex_);
    sizes_[data] = static_cast<int64_t>(bytes);
    live_ += static_cast<int64_t>(bytes);
    peak_ = std::max(peak_, live_);
    return {data, data, release, at::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  std::tuple<int64_t, int64_t> read() {
    const std::lock_guard lock(mutex_);
    return {live_, std::exchange(peak_, live_)};
  }

 private:
  static void release(void* data) {
    CountingAllocator& self = installed();
    {
      const std::lock_guard lock(self.mutex_);
      if (const auto entry = self.sizes_.extract(data)) self.live_ -= entry.mapped();
    }
    self.inner_->raw_deallocate(data);
  }

  c10::Allocator* inner_ = c10::GetCPUAllocator();
  std::mutex mutex_;
  std::unordered_map<void*, int64_t> sizes_;
  int64_t live_ = 0, peak_ = 0;
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  // The bytes now, and the most since the last call. Counting starts with the first call.
  m.def(conservative("cpu_tensor_bytes() -> (int, int)"),
        [] { return CountingAllocator::installed().read(); });
}

}  // namespace shardwright
