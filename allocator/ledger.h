// What the allocator tells the outside: statistics, a stream of events, and snapshots.
#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "allocator/device.h"

namespace shardwright::allocator {

using PoolId = std::pair<unsigned long long, unsigned long long>;
constexpr PoolId kDefaultPool{0, 0};

// Whatever the caller wants kept with an allocation, such as a stack trace.
using Context = std::shared_ptr<void>;

constexpr size_t kAlignment = 512;
constexpr size_t kLargestSmall = kMiB;

struct Counter {
  int64_t current = 0;
  int64_t peak = 0;
  int64_t added = 0;
  int64_t addedAtReset = 0;
  int64_t removedAtReset = 0;

  void add(size_t amount) {
    added += static_cast<int64_t>(amount);
    current += static_cast<int64_t>(amount);
    peak = std::max(peak, current);
  }
  void remove(size_t amount) { current -= static_cast<int64_t>(amount); }
  int64_t totalAdded() const { return added - addedAtReset; }
  int64_t totalRemoved() const { return added - current - removedAtReset; }
  void resetPeak() { peak = current; }
  void resetTotals() {
    addedAtReset = added;
    removedAtReset = added - current;
  }
};

struct Counters {
  Counter liveBlocks;
  Counter liveBytes;
  Counter requestedBytes;
  Counter activeBlocks;  // live, or freed and still in use by a recorded stream
  Counter activeBytes;
  Counter segments;
  Counter reservedBytes;

  void forEach(void (Counter::*action)()) {
    for (Counter* counter :
         {&liveBlocks, &liveBytes, &requestedBytes, &activeBlocks, &activeBytes, &segments, &reservedBytes}) {
      (counter->*action)();
    }
  }
};

struct Tallies {
  int64_t retries = 0;
  int64_t outOfMemory = 0;
  int64_t synchronizations = 0;
  int64_t deviceAllocations = 0;
  int64_t deviceFrees = 0;
};

struct PoolReserved {
  Counter all;
  Counter small;
  Counter large;
};

struct Stats {
  Counters all;
  Counters small;
  Counters large;
  Tallies tallies;
  std::map<PoolId, PoolReserved> privatePools;  // an entry outlives its pool, until its peak is reset

  void forEach(void (Counter::*action)()) {
    for (Counters* counters : {&all, &small, &large}) counters->forEach(action);
    for (auto& [id, pool] : privatePools) {
      for (Counter* counter : {&pool.all, &pool.small, &pool.large}) (counter->*action)();
    }
  }

  size_t live() const { return all.liveBytes.current; }
  size_t pending() const { return all.activeBytes.current - all.liveBytes.current; }
  size_t reserved() const { return all.reservedBytes.current; }
  size_t cached() const { return std::max<int64_t>(0, all.reservedBytes.current - all.activeBytes.current); }
};

enum class Action { Allocate, FreeRequested, FreeCompleted, SegmentAllocate, SegmentFree, Map, Unmap };

struct Happening {
  Action action;
  Extent extent;
  Stream stream;
  PoolId pool;
  Context context;
  bool inGraph = false;  // a graph's node: it has memory only while a launch has made it
};

enum class BlockState : uint8_t {
  Free,
  Live,
  Pending,  // freed, but a recorded stream may still use it
  Lent,     // part of a live block that is addressed through an alias
  Hole,     // addresses with no memory behind them
};

struct BlockView {
  size_t size;
  size_t requested;
  BlockState state;
  Context context;
};

struct SegmentView {
  Extent extent;
  Stream stream = 0;
  PoolId pool;
  bool small = false;
  bool growing = false;
  int32_t serial = 0;  // ascends in the order in which segments were made
  std::vector<BlockView> blocks;
};

struct Page {
  size_t size;
  PageHandle handle;
};

// The driver's objects behind an allocation, as needed to share it with another process.
struct Backing {
  enum class Kind { Pages, Segment, Pool, Graph };
  Kind kind;
  Extent extent;  // covers the allocation
  std::vector<Page> pages;
};

struct Ledger {
  Stats stats;
  std::function<void(const Happening&)> listener;  // called under the allocator's lock; must not throw

  template <typename Change>
  void update(bool small, const Change& change) {
    change(stats.all);
    change(small ? stats.small : stats.large);
  }
  void allocated(bool small, size_t size, size_t requested) {
    update(small, [=](Counters& counters) {
      counters.liveBlocks.add(1);
      counters.liveBytes.add(size);
    });
    activated(small, size, requested);
  }
  void freed(bool small, size_t size) {
    update(small, [=](Counters& counters) {
      counters.liveBlocks.remove(1);
      counters.liveBytes.remove(size);
    });
  }
  void activated(bool small, size_t size, size_t requested) {
    update(small, [=](Counters& counters) {
      counters.activeBlocks.add(1);
      counters.activeBytes.add(size);
      counters.requestedBytes.add(requested);
    });
  }
  void completed(bool small, size_t size, size_t requested) {
    update(small, [=](Counters& counters) {
      counters.activeBlocks.remove(1);
      counters.activeBytes.remove(size);
      counters.requestedBytes.remove(requested);
    });
  }
  void tell(Action action, Extent extent, Stream stream, PoolId pool, const Context& context = {},
            bool inGraph = false) const {
    if (listener) listener({action, extent, stream, pool, context, inGraph});
  }
};

// For the verify() methods, which tests call after each step.
inline void require(bool holds, const char* invariant) {
  if (!holds) throw std::logic_error(std::string("allocator invariant broken: ") + invariant);
}

}  // namespace shardwright::allocator
