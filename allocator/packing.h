// Keeping free bytes out of pages that also hold live ones.
//
// Such bytes are stranded: they can be neither released nor stitched into the middle of a block. Sizes that
// vary leave some at each gap between blocks, and one large request may then take the program to its peak at
// once. So they are bounded on the way up, by the size of pages and by where blocks go.
#pragma once

#include "allocator/heap.h"
#include "allocator/pages.h"

namespace shardwright::allocator {

class Packing {
 public:
  Packing(const Pages& pages, size_t granule) : pages_(pages), granule_(granule) {}

  // Call before the cache grows. `capacity` is all that it could hold, what it has included.
  void growing(const Heap& heap, size_t capacity);
  size_t pageSize(size_t request) const;
  // Call when the idle pages have been released.
  void released();

  // Call at each large request. `live` does not count it yet.
  void observe(const Heap& heap, size_t live, size_t request) {
    largestRequest_ = std::max(largestRequest_, request);
    mostLive_ = std::max(mostLive_, live + request);
    if (++requests_ % kRequestsPerLook == 0) look(heap, live + request);
  }
  // Whether so much is stranded that blocks should go where place() says.
  bool active() const { return level_ != Level::Loose; }
  // The parts of `runs` that serve a request and leave the least stranded. Several must be stitched, in their
  // order. Empty if it finds no place.
  std::vector<Extent> place(const std::vector<Run>& runs, size_t size, bool mayStitch);

 private:
  enum class Level : uint8_t { Loose, Placing, Stitching };
  static constexpr size_t kRequestsPerLook = 4;

  struct Choice {
    int64_t cost;
    std::vector<Extent> sources;
    size_t calls = 0;
  };

  void look(const Heap& heap, size_t live);
  const std::vector<Run>& gaps(const Heap& heap);
  int64_t harm(Extent gap) const;
  std::optional<Choice> inOneRun(const std::vector<Run>& runs, size_t size) const;
  std::optional<Choice> betweenEnds(std::vector<Run> runs, size_t size) const;

  const Pages& pages_;
  size_t granule_;
  std::vector<Run> gaps_;
  Level level_ = Level::Loose;
  size_t capacity_ = 0;
  size_t requests_ = 0;
  size_t largestRequest_ = 0;
  size_t mostLive_ = 0;
  size_t mostLiveAtLook_ = 0;
  size_t mostGaps_ = 0;
  double recentLive_ = 0;
  int64_t bytesForACall_ = 0;
  size_t stitchCalls_ = 0;  // what place() has asked of the driver
  bool smallestPages_ = false;
};

}  // namespace shardwright::allocator
