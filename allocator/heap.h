// Address ranges cut into blocks, with a best-fit list per stream. Bookkeeping only: no driver calls.
#pragma once

#include <deque>
#include <list>

#include "allocator/block.h"

namespace shardwright::allocator {

struct Pool;

struct Range {
  Extent extent;
  bool growing;  // reserved addresses that are mapped on demand, rather than a segment
  int32_t serial;
  Block* first;
};

// Adjacent blocks that are not in use by the program. `first` stays valid while later parts are cut out.
struct Run {
  Block* first;
  Extent extent;
};

class Heap {
 public:
  Heap(Pool& pool, bool small) : pool_(pool), small_(small) {}

  Pool& pool() const { return pool_; }
  bool small() const { return small_; }
  std::list<Range>& ranges() { return ranges_; }
  const std::list<Range>& ranges() const { return ranges_; }
  const std::vector<Block*>& pending() const { return pending_; }

  // The new range is one hole if it is growing, and else one free block.
  Block* addRange(Extent extent, bool growing, int32_t serial, Lane& lane);
  void removeRange(const Range& range);  // it must consist of one free block or hole

  Block* bestFit(const Lane& lane, size_t size) const;

  // Makes one live block of `extent`, which lies in free blocks at or after `from`.
  Block* cut(Block* from, Extent extent);
  // Frees a block that is in no list, for its own lane.
  void give(Block* block);

  void addPending(Block* block);
  // Frees a pending block for `lane` without merging it, so that pointers to its neighbours stay valid.
  // The caller must cut from it next.
  void endPending(Block* block, Lane& lane, uint64_t freedAt);
  template <typename Finished>
  void givePendingIf(const Finished& finished) {
    std::erase_if(pending_, [&](Block* block) {
      if (!finished(*block)) return false;
      give(block);
      return true;
    });
  }

  Block* fillHole(Block* hole, size_t size, Lane& lane);  // its first `size` bytes become free
  void makeHole(Block* block);                            // from a block that cut() returned

  // The longest runs of blocks for which `accepts` holds, in no particular order.
  template <typename Accepts>
  void findRuns(const Accepts& accepts, std::vector<Run>& runs) const {
    runs.clear();
    const auto startAt = [&](Block* first) {
      if (!accepts(*first) || (first->prev && accepts(*first->prev))) return;
      const Block* last = first;
      while (last->next && accepts(*last->next)) last = last->next;
      runs.push_back({first, {first->address, last->end() - first->address}});
    };
    for (const FreeList& list : free_) {
      for (const FreeEntry& entry : list) startAt(entry.block);
    }
    for (Block* block : pending_) startAt(block);
    for (Block* block : holes_) startAt(block);
  }

  void verify() const;

 private:
  Block* newBlock();
  Block* split(Block* block, size_t size);
  void absorbNext(Block* block);
  void list(Block* block);
  void unlist(Block* block) { block->spareEntry = free_[block->lane->index].extract(block->entry); }

  Pool& pool_;
  bool small_;
  std::list<Range> ranges_;
  std::deque<FreeList> free_;  // by lane index
  std::vector<Block*> pending_;
  std::set<Block*> holes_;
  std::deque<Block> storage_;
  std::vector<Block*> spare_;
};

struct Pool {
  explicit Pool(PoolId id) : id(std::move(id)) {}
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  bool isDefault() const { return id == kDefaultPool; }
  Heap& heapFor(size_t size) { return size <= kLargestSmall ? small : large; }
  std::array<Heap*, 2> heaps() { return {&small, &large}; }

  PoolId id;
  int users = 0;
  bool lendsOnOom = false;
  bool splits = true;
  bool usedEagerly = false;  // it has served an allocation outside any capture
  bool pinned = false;       // a graph or a checkpoint holds its addresses, free or not
  bool hasUnmarkedUses = false;
  uint64_t settledAt = 0;                 // Lanes::progress() when its pending blocks were last looked at
  std::shared_ptr<SegmentSource> source;  // the user's own allocator, if any
  Heap small{*this, true};
  Heap large{*this, false};
};

}  // namespace shardwright::allocator
