#include "allocator/heap.h"

namespace shardwright::allocator {
namespace {

// The free block at the growing end of a range ranks after all others. Placement then does not depend on
// how much happens to be mapped, so a repeated step repeats its layout.
constexpr size_t kAtEnd = size_t{1} << 62U;

size_t rankOf(const Block& block) {
  const bool atEnd = block.range->growing && block.next && block.next->state == BlockState::Hole;
  return block.size + (atEnd ? kAtEnd : 0);
}

bool isFreeFor(const Block* block, const Lane* lane) {
  return block && block->state == BlockState::Free && block->lane == lane;
}

}  // namespace

Block* Heap::newBlock() {
  if (spare_.empty()) {
    Block& block = storage_.emplace_back();
    FreeList scratch{{0, 0, &block}};
    block.spareEntry = scratch.extract(scratch.begin());
    block.heap = this;
    return &block;
  }
  Block* block = spare_.back();
  spare_.pop_back();
  return block;
}

void Heap::list(Block* block) {
  if (block->lane->index >= free_.size()) free_.resize(block->lane->index + 1);
  block->state = BlockState::Free;
  block->spareEntry.value() = {rankOf(*block), block->address, block};
  block->entry = free_[block->lane->index].insert(std::move(block->spareEntry)).position;
}

// The left part keeps its identity, in a split as in a merge.
Block* Heap::split(Block* block, size_t size) {
  Block* rest = newBlock();
  rest->address = block->address + size;
  rest->size = block->size - size;
  rest->lane = block->lane;
  rest->freedAt = block->freedAt;
  rest->range = block->range;
  rest->state = block->state;
  rest->prev = block;
  rest->next = std::exchange(block->next, rest);
  if (rest->next) rest->next->prev = rest;
  block->size = size;
  return rest;
}

void Heap::absorbNext(Block* block) {
  Block* next = block->next;
  block->size += next->size;
  block->freedAt = std::max(block->freedAt, next->freedAt);
  block->next = next->next;
  if (block->next) block->next->prev = block;
  spare_.push_back(next);
}

Block* Heap::addRange(Extent extent, bool growing, int32_t serial, Lane& lane) {
  Block* block = newBlock();
  block->address = extent.begin;
  block->size = extent.size;
  block->prev = block->next = nullptr;
  block->lane = &lane;
  block->freedAt = 0;
  block->range = &ranges_.emplace_back(Range{extent, growing, serial, block});
  if (growing) {
    block->state = BlockState::Hole;
    holes_.insert(block);
  } else {
    list(block);
  }
  return block;
}

void Heap::removeRange(const Range& range) {
  Block* block = range.first;
  if (block->state == BlockState::Free) unlist(block);
  holes_.erase(block);
  spare_.push_back(block);
  ranges_.remove_if([block](const Range& other) { return other.first == block; });
}

Block* Heap::bestFit(const Lane& lane, size_t size) const {
  if (lane.index >= free_.size()) return nullptr;
  const FreeList& list = free_[lane.index];
  auto found = list.lower_bound({size, 0, nullptr});
  if (found != list.end() && found->block->size < size) found = list.lower_bound({size + kAtEnd, 0, nullptr});
  return found == list.end() ? nullptr : found->block;
}

Block* Heap::cut(Block* from, Extent extent) {
  Block* block = from;
  while (block->end() <= extent.begin) block = block->next;
  unlist(block);
  block->state = BlockState::Live;
  Block* before = block->address < extent.begin ? block : nullptr;
  if (before) block = split(before, extent.begin - before->address);

  Block* after = block->size > extent.size ? split(block, extent.size) : nullptr;
  while (block->size < extent.size) {
    Block* next = block->next;
    unlist(next);
    if (next->end() > extent.end()) after = split(next, extent.end() - next->address);
    absorbNext(block);
  }
  if (before) give(before);
  if (after) give(after);
  return block;
}

void Heap::give(Block* block) {
  if (isFreeFor(block->next, block->lane)) {
    unlist(block->next);
    absorbNext(block);
  }
  if (isFreeFor(block->prev, block->lane)) {
    block = block->prev;
    unlist(block);
    absorbNext(block);
  }
  list(block);
}

void Heap::addPending(Block* block) {
  block->state = BlockState::Pending;
  pending_.push_back(block);
}

void Heap::endPending(Block* block, Lane& lane, uint64_t freedAt) {
  std::erase(pending_, block);
  block->lane = &lane;
  block->freedAt = freedAt;
  list(block);
}

Block* Heap::fillHole(Block* hole, size_t size, Lane& lane) {
  holes_.erase(hole);
  if (hole->size > size) holes_.insert(split(hole, size));
  hole->lane = &lane;
  hole->freedAt = 0;
  Block* filled = isFreeFor(hole->prev, &lane) ? hole->prev : hole;
  give(hole);
  return filled;
}

void Heap::makeHole(Block* block) {
  block->state = BlockState::Hole;
  if (block->next && block->next->state == BlockState::Hole) {
    holes_.erase(block->next);
    absorbNext(block);
  }
  if (block->prev && block->prev->state == BlockState::Hole) {
    absorbNext(block->prev);
  } else {
    holes_.insert(block);
  }
}

void Heap::verify() const {
  size_t free = 0;
  size_t pending = 0;
  size_t holes = 0;
  for (const Range& range : ranges_) {
    Address at = range.extent.begin;
    const Block* prev = nullptr;
    for (Block* block = range.first; block; prev = std::exchange(block, block->next)) {
      require(block->address == at && block->prev == prev && block->range == &range, "blocks tile a range");
      require(block->size != 0 && block->size % kAlignment == 0, "sizes are aligned");
      at = block->end();
      if (block->state == BlockState::Free) {
        free++;
        require(!isFreeFor(prev, block->lane), "a lane's adjacent free blocks are merged");
        require(block->entry->block == block && block->entry->rank % kAtEnd == block->size &&
                    free_.at(block->lane->index).contains(*block->entry),
                "a free block is listed under its lane and size");
        require(block->uses.empty() && !block->context, "a free block has no users");
      } else if (block->state == BlockState::Hole) {
        holes++;
        require(holes_.contains(block) && (!prev || prev->state != BlockState::Hole), "holes are merged");
      } else if (block->state == BlockState::Pending) {
        pending++;
        require(!block->uses.empty(), "a pending block waits for something");
      }
    }
    require(at == range.extent.end(), "blocks fill their range");
  }
  for (const FreeList& list : free_) free -= list.size();
  require(free == 0 && pending == pending_.size() && holes == holes_.size(), "lists hold no stray blocks");
}

}  // namespace shardwright::allocator
