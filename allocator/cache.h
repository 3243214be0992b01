// The caching policy. A request is served by the first of these that works:
//   1. the best-fitting free block of its own stream;
//   2. free or pending neighbours of any stream, if it may wait for them: with `stream_waits`, or once
//      memory has run out;
//   3. an alias that exists already;
//   4. a new alias, if growing would leave too much memory idle;
//   5. new pages.
// Near the device's capacity, packing.h may choose the place instead.
// The caller holds the lock, and decides what to do when none works.
#pragma once

#include <limits>

#include "allocator/aliases.h"
#include "allocator/options.h"
#include "allocator/packing.h"

namespace shardwright::allocator {

struct Request {
  size_t size;  // aligned
  size_t requested;
  Lane* lane;
  Pool* pool;
  bool urgent = false;  // memory has run out, so any wait or stitch is better than failing
};

class Cache {
 public:
  Cache(Device& device, const Options& options, Lanes& lanes, Ledger& ledger);

  // Each returns a block for activate(), or null.
  Block* takeCached(const Request& request);
  Block* takeNew(const Request& request, size_t allowance);
  Block* takeAt(const Request& request, Address address, bool anyLane);

  Address activate(Block* block, const Request& request, Context context);
  // Returns the block's size, or 0 if no live block begins there. Never fails.
  size_t free(Address address, const Context& context);
  Block* find(Address address) const { return live_.find(address); }

  // Records the events that had to be put off, and frees the blocks whose uses are over.
  void settle(Pool& pool);
  // Ends every pending use. Call it right after a synchronization.
  void settleIdle(Pool& pool);
  bool hasIdleMemory(Pool& pool) const;
  // Returns idle memory to the driver. Call it right after settleIdle().
  void release(Pool& pool);
  void sweep() { pages_.sweep(); }
  void regrant();

  size_t reserved() const { return reserved_; }
  size_t largestFree(Pool& pool) const;
  Backing backing(const Block& block) const;
  void view(Pool& pool, std::vector<SegmentView>& segments) const;

  struct Totals {
    size_t liveBlocks = 0;
    size_t live = 0;
    size_t pending = 0;
    size_t reserved = 0;
  };
  void verify(Pool& pool, Totals& totals) const;
  void verify(const Totals& totals) const;

 private:
  // What a request may do to get at a block that is not simply free for its stream.
  struct Rights {
    Lane& lane;
    bool mayWait;   // for the events of a pending block
    bool mayFence;  // for the other allocating streams
    bool mayShare;  // take blocks of other streams at all
  };
  struct Site {
    Run run;
    size_t missing;  // bytes of holes among the run's first `size`
  };

  Block* takePacked(const Request& request);
  Block* takeNeighbours(const Request& request);
  Rights rightsOf(const Request& request);
  bool needsFence(const Block& block, const Lane& lane) const;
  bool accessible(const Block& block, const Rights& rights) const;
  void findRuns(Heap& heap, const Rights& rights, bool withHoles);
  const Run& runAround(Address address) const;
  bool needsWait(const Run& run, size_t size, const Lane& lane) const;
  void await(Block* from, Extent extent, Lane& lane);
  Block* seize(Heap& heap, Block* from, Extent extent, Lane& lane);
  Block* seize(Heap& heap, const Window& window, const Request& request);

  void retire(Block* block, const Context& context);
  void unstitch(Block* block, const Context& context);
  void markUses(Block& block);
  void complete(Block& block, const Context& context);

  // Growth and release: cache_growth.cpp.
  bool growsInPlace(const Pool& pool) const { return granule_ != 0 && !pool.source && pool.splits; }
  bool stitches(const Heap& heap) const;
  SegmentSource& sourceOf(Pool& pool) const { return pool.source ? *pool.source : device_; }
  Block* takeSegment(const Request& request, size_t allowance);
  std::optional<Site> findSite(Heap& heap, const Request& request, const Rights& rights);
  Block* stitch(Heap& heap, const Request& request, const Rights& rights, const Site& site, size_t room);
  std::vector<Extent> stitchable() const;
  bool mayMap(size_t pages, size_t rations) const;
  Block* fill(Block* hole, size_t bytes, const Request& request, size_t room);
  void releasePages(Heap& heap, Range& range);
  void account(Heap& heap, Action action, Extent extent, const Lane& lane);
  void countRange(const Heap& heap, void (Counter::*change)(size_t));

  Device& device_;
  Options options_;
  Lanes& lanes_;
  Ledger& ledger_;
  size_t granule_;
  Pages pages_;
  Aliases aliases_;
  Packing packing_;
  BlockTable live_;
  std::vector<Run> runs_;  // the latest findRuns(), sorted by address
  size_t reserved_ = 0;
  size_t liveBytes_ = 0;
  size_t mostLiveBytes_ = 0;
  int32_t rangeSerial_ = 0;
};

}  // namespace shardwright::allocator
