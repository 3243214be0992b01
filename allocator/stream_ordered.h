// The async policy: the driver's stream-ordered pool places the blocks, and this orders their frees.
// The caller holds the lock.
#pragma once

#include <deque>
#include <map>
#include <unordered_map>

#include "allocator/lanes.h"
#include "allocator/ledger.h"

namespace shardwright::allocator {

// A stream capture whose allocations become nodes of its graph.
struct Capture {
  uint64_t id;
  PoolId pool;
  StreamRef origin;  // the stream that began the capture and will end it
};

class StreamOrdered {
 public:
  struct Allocation {
    Extent extent;
    size_t requested;
    Lane* lane;
    std::optional<Capture> capture;
    std::vector<Use> uses;
    Context context;

    PoolId pool() const { return capture ? capture->pool : kDefaultPool; }
    bool small() const { return extent.size <= kLargestSmall; }
  };

  StreamOrdered(Device& device, Lanes& lanes, Ledger& ledger)
      : device_(device), lanes_(lanes), ledger_(ledger) {}

  // 0 when memory is exhausted. `throttle` is the most live and pending bytes at which `lane` runs ahead.
  Address allocate(size_t size, size_t requested, Lane& lane, const std::optional<Capture>& capture,
                   size_t throttle, const Context& context);
  // Returns the size, or 0 if no allocation begins there. Never fails.
  size_t free(Address address, const Context& context);
  Allocation* find(Address address);

  void beginCapture(const Capture& capture) { graphs_[capture.pool].recording.push_back(capture.id); }
  // Returns how many of the capture's allocations its graph does not free.
  size_t endCapture(const Capture& capture);
  void dropGraphs(PoolId pool);
  bool hasGraphMemory(PoolId pool) const;

  // Makes the frees that had to be put off, and forgets those that have finished.
  void settle();
  void trim();  // call it right after a synchronization
  void measure();

  bool used() const { return usedPool_ || usedGraphs_; }
  size_t live() const { return live_; }
  size_t pending() const { return pending_; }
  void view(std::optional<PoolId> pool, std::vector<SegmentView>& segments) const;

 private:
  struct Graphs {  // those that share a pool
    std::vector<uint64_t> recording;
    std::vector<Allocation> leftovers;  // freed by the program, but made anew by each launch
  };
  struct PendingFree {
    Allocation allocation;
    Use use;
  };

  void tell(Action action, const Allocation& allocation, const Context& context);
  void dispose(Allocation& allocation);
  bool recording(const Capture& capture) const;
  void freeInGraph(Allocation& allocation);
  void freeAfterUses(Allocation& allocation);
  void complete(const Allocation& allocation);

  Device& device_;
  Lanes& lanes_;
  Ledger& ledger_;
  Lane* freeLane_ = nullptr;
  // A graph that was destroyed unlaunched gives up its addresses while tensors may still hold them.
  std::unordered_multimap<Address, Allocation> allocations_;
  std::map<PoolId, Graphs> graphs_;
  std::deque<PendingFree> inFlight_;
  std::vector<Allocation> postponed_;
  size_t live_ = 0;
  size_t pending_ = 0;
  size_t reserved_ = 0;
  bool usedPool_ = false;
  bool usedGraphs_ = false;
};

}  // namespace shardwright::allocator
