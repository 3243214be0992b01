// A stretch of addresses in one state, and the table that finds a live one by its address.
#pragma once

#include <set>
#include <vector>

#include "allocator/lanes.h"
#include "allocator/ledger.h"

namespace shardwright::allocator {

struct Block;
struct Range;
class Heap;

struct FreeEntry {
  size_t rank;
  Address address;
  Block* block;
  bool operator<(const FreeEntry& other) const {
    return rank != other.rank ? rank < other.rank : address < other.address;
  }
};
using FreeList = std::set<FreeEntry>;

struct Block {
  Address address = 0;
  size_t size = 0;
  Block* prev = nullptr;  // neighbours within the range
  Block* next = nullptr;
  Lane* lane = nullptr;  // the stream that may use it without waiting for another allocating stream
  uint64_t freedAt = 0;
  Heap* heap = nullptr;
  Range* range = nullptr;  // null for a block that is addressed through an alias
  BlockState state = BlockState::Hole;
  FreeList::iterator entry;
  FreeList::node_type spareEntry;  // kept between listings, so that listing allocates nothing
  Block* nextInBucket = nullptr;
  size_t requested = 0;
  std::vector<Use> uses;
  Context context;

  Address end() const { return address + size; }
  Extent extent() const { return {address, size}; }
};

inline bool isFree(const Block& block) { return block.state == BlockState::Free; }

// Chained through the blocks themselves: every free does one look-up, and it must not allocate.
class BlockTable {
 public:
  void insert(Block* block) {
    if (++count_ > buckets_.size() / 2) grow();
    link(block);
  }
  Block* find(Address address) const {
    Block* block = buckets_[bucket(address)];
    while (block && block->address != address) block = block->nextInBucket;
    return block;
  }
  Block* remove(Address address) {
    Block** link = &buckets_[bucket(address)];
    while (*link && (*link)->address != address) link = &(*link)->nextInBucket;
    Block* block = *link;
    if (block) {
      *link = block->nextInBucket;
      count_--;
    }
    return block;
  }
  size_t size() const { return count_; }

 private:
  static constexpr unsigned kFirstBits = 10;
  static constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;

  size_t bucket(Address address) const { return (address / kAlignment * kGoldenRatio) >> shift_; }
  void link(Block* block) { block->nextInBucket = std::exchange(buckets_[bucket(block->address)], block); }
  void grow() {
    const std::vector<Block*> old = std::exchange(buckets_, std::vector<Block*>(buckets_.size() * 2));
    shift_--;
    for (Block* block : old) {
      while (block) link(std::exchange(block, block->nextInBucket));
    }
  }

  std::vector<Block*> buckets_ = std::vector<Block*>(size_t{1} << kFirstBits);
  unsigned shift_ = 64 - kFirstBits;
  size_t count_ = 0;
};

}  // namespace shardwright::allocator
