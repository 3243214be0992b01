// One device's allocator: the lock, private pools, and what happens when memory runs out.
#pragma once

#include <mutex>
#include <string>

#include "allocator/cache.h"
#include "allocator/stream_ordered.h"

namespace shardwright::allocator {

class OutOfMemory : public std::runtime_error {
 public:
  OutOfMemory(const std::string& message, MemoryInfo memory) : std::runtime_error(message), memory(memory) {}
  MemoryInfo memory;
};

// The result of an allocation or a free, with the totals right after it, for a profiler.
struct Receipt {
  Address address = 0;
  size_t size = 0;
  size_t live = 0;
  size_t reserved = 0;
};

struct SavedBlock {
  Extent extent;
  size_t requested;
  StreamRef stream;
  Context context;
};

// Thread-safe. Misuse throws std::invalid_argument; a driver's failure, DeviceError. Neither loses memory.
class DeviceAllocator {
 public:
  // `reclaim` is called without the lock before the cache grows, and may free blocks.
  DeviceAllocator(Device& device, const Options& options, std::function<void()> reclaim = {});

  Receipt allocate(size_t bytes, StreamRef stream, Context context = {});
  Receipt allocateAt(Address address, size_t bytes, StreamRef stream, Context context = {});
  Receipt free(Address address, const Context& context = {});  // of size 0 if the address is foreign
  void recordStream(Address address, StreamRef stream);        // ignores a foreign address

  // Releases the idle memory of the default pool and of abandoned pools, or of one abandoned pool.
  void emptyCache(PoolId only = kDefaultPool);
  void setLimit(size_t bytes);
  void addPeer(int peer);

  // Private pools. retainPool() and beginRouting() each add a user, and releasePool() removes one.
  void retainPool(PoolId id, std::shared_ptr<SegmentSource> source = nullptr);
  void releasePool(PoolId id);
  int poolUsers(PoolId id);
  void setLendsOnOom(PoolId id, bool lends);
  void setNoSplit(PoolId id);
  // Sends allocations on the streams that `filter` accepts to the pool. A capture may follow on `origin`.
  // Returns a number for unfreedIn().
  uint64_t beginRouting(PoolId id, std::function<bool(Stream)> filter, StreamRef origin);
  void endRouting(PoolId id);
  // In async mode, how many allocations an ended capture left for its graph's next launch to free.
  size_t unfreedIn(uint64_t capture);

  std::vector<SavedBlock> checkpoint(PoolId id);
  // Makes `blocks` the pool's live blocks, and returns the addresses that were live before.
  std::vector<Address> restore(PoolId id, const std::vector<SavedBlock>& blocks);

  Stats stats();
  void resetPeaks();
  void resetTotals();
  size_t largestFree();
  std::vector<SegmentView> snapshot(std::optional<PoolId> only = std::nullopt);
  std::optional<Backing> backing(Address address);
  std::optional<SegmentView> describe(Address address);  // a live block, as a segment of its own
  void listen(std::function<void(const Happening&)> listener);
  // Runs `action` under the lock, which it may take again.
  template <typename Action>
  auto locked(const Action& action) {
    const Lock lock(mutex_);
    return action();
  }
  void verify();

 private:
  using Lock = std::lock_guard<std::recursive_mutex>;
  struct Route {
    Capture capture;
    std::function<bool(Stream)> filter;
  };

  Request route(size_t bytes, StreamRef stream, std::optional<Capture>& capture);
  Address obtain(const Request& request, const std::optional<Capture>& capture, bool async, Context& context);
  Address recover(Request request, const std::optional<Capture>& capture, bool async, Context& context);
  bool releaseIdle(PoolId only, const Pool* needy);
  [[noreturn]] void failOutOfMemory(size_t bytes);
  void settle();
  Pool& privatePool(PoolId id);
  size_t allowance() const;
  Receipt receipt(Address address, size_t size) const;

  Device& device_;
  const Options options_;
  const std::function<void()> reclaim_;
  const size_t capacity_;
  // Recursive, since a pool's own allocator or an observer may call back.
  std::recursive_mutex mutex_;
  Ledger ledger_;
  Lanes lanes_;
  Cache cache_;
  StreamOrdered ordered_;
  std::map<PoolId, Pool> pools_;
  Pool& defaultPool_;
  std::vector<Route> routes_;
  std::map<uint64_t, size_t> unfreed_;  // by capture; only those that left something
  uint64_t captures_ = 0;
  size_t limit_ = std::numeric_limits<size_t>::max();
};

}  // namespace shardwright::allocator
