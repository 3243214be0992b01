// Reading the cache without changing it: snapshots, backing pages and invariants.
#include "allocator/cache.h"

namespace shardwright::allocator {

size_t Cache::largestFree(Pool& pool) const {
  std::vector<Run> runs;
  pool.large.findRuns(isFree, runs);
  size_t largest = 0;
  for (const Run& run : runs) largest = std::max(largest, run.extent.size);
  return largest;
}

Backing Cache::backing(const Block& block) const {
  if (block.range && !block.range->growing) return {Backing::Kind::Segment, block.range->extent, {}};
  std::vector<Extent> sources;
  if (block.range) {
    sources.push_back(block.extent());
  } else {
    for (const Block* part : aliases_.blocks().at(block.address).parts) sources.push_back(part->extent());
  }
  const size_t lead = sources.front().begin - pages_.around(sources.front()).begin;
  Backing backing{Backing::Kind::Pages, {block.address - lead, 0}, {}};
  for (const Extent& source : sources) {
    pages_.forEach(pages_.around(source), [&](Address, const Page& page) {
      backing.pages.push_back(page);
      backing.extent.size += page.size;
    });
  }
  return backing;
}

// A stitched block appears at its alias and its parts do not, so each byte of memory appears once.
void Cache::view(Pool& pool, std::vector<SegmentView>& segments) const {
  const auto open = [&](const Block& block, bool growing, int32_t serial) {
    segments.push_back(
        {{block.address, 0}, block.lane->stream, pool.id, block.heap->small(), growing, serial, {}});
  };
  const auto append = [&](const Block& block) {
    segments.back().extent.size += block.size;
    segments.back().blocks.push_back(
        {block.size, isFree(block) ? 0 : block.requested, block.state, block.context});
  };
  for (Heap* heap : pool.heaps()) {
    for (const Range& range : heap->ranges()) {
      bool opened = false;
      for (const Block* block = range.first; block; block = block->next) {
        const bool shown = block->state != BlockState::Hole && block->state != BlockState::Lent;
        if (shown && !opened) open(*block, range.growing, range.serial);
        if (shown) append(*block);
        opened = shown;
      }
    }
  }
  if (!pool.isDefault()) return;
  for (const auto& [address, stitched] : aliases_.blocks()) {
    open(stitched.block, true, rangeSerial_);
    append(stitched.block);
  }
}

void Cache::verify(Pool& pool, Totals& totals) const {
  size_t lent = 0;
  for (Heap* heap : pool.heaps()) {
    heap->verify();
    for (const Range& range : heap->ranges()) {
      for (const Block* block = range.first; block; block = block->next) {
        if (block->state == BlockState::Hole) {
          require(pages_.count(block->extent()) == 0, "a hole has no pages");
          continue;
        }
        totals.reserved += block->size;
        if (block->state == BlockState::Pending) totals.pending += block->size;
        if (block->state == BlockState::Lent) lent += block->size;
        if (block->state != BlockState::Live) continue;
        require(live_.find(block->address) == block, "a live block is found by its address");
        totals.live += block->size;
        totals.liveBlocks++;
      }
    }
  }
  if (pool.isDefault()) {
    for (const auto& [address, stitched] : aliases_.blocks()) {
      require(live_.find(address) == &stitched.block, "a stitched block is found by its address");
      lent -= stitched.block.size;
      totals.live += stitched.block.size;
      totals.liveBlocks++;
    }
  }
  require(lent == 0, "lent parts add up to the stitched blocks");
}

void Cache::verify(const Totals& totals) const {
  require(totals.liveBlocks == live_.size() && totals.live == liveBytes_, "the table holds the live blocks");
  require(totals.reserved == reserved_ && pages_.bytes() <= reserved_, "blocks add up to the reserved bytes");
}

}  // namespace shardwright::allocator
