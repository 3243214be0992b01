// Getting memory from the driver, avoiding that by stitching, and giving memory back.
#include <cmath>

#include "allocator/cache.h"

namespace shardwright::allocator {
namespace {

constexpr size_t kLeastGrowth = 16 * kMiB;

// Aliases can be dropped only on an idle device, so their driver calls are rationed. The share of memory
// that may lie idle before stitching sets in rises as the first ration is spent, which makes the rest last.
constexpr size_t kBytesPerAliasCall = 8 * kMiB;
constexpr size_t kMostRations = 8;
constexpr double kIdleShareAtFirst = 0.03;
constexpr double kIdleShareAtLast = 0.09;

// PyTorch's sizes, on which users of MemPool rely when they register segments with NCCL.
size_t segmentSize(size_t size) {
  if (size <= kLargestSmall) return 2 * kMiB;
  return size < 10 * kMiB ? 20 * kMiB : roundUp(size, 2 * kMiB);
}

size_t totalSize(const std::vector<Extent>& extents) {
  size_t total = 0;
  for (const Extent& extent : extents) total += extent.size;
  return total;
}

bool isEmpty(const Range& range) { return range.first->state == BlockState::Hole && !range.first->next; }

Block* firstHole(Block* from) {
  while (from->state != BlockState::Hole) from = from->next;
  return from;
}

}  // namespace

bool Cache::stitches(const Heap& heap) const {
  return options_.stitch && granule_ != 0 && !heap.small() && heap.pool().isDefault();
}

Block* Cache::takeNew(const Request& request, size_t allowance) {
  if (!growsInPlace(*request.pool)) return takeSegment(request, allowance);
  Heap& heap = request.pool->heapFor(request.size);
  Lane& lane = *request.lane;
  const Rights rights = rightsOf(request);
  size_t room = std::min(allowance, device_.memory().free);
  if (request.size > room + reserved_) return nullptr;
  packing_.growing(heap, room + reserved_);
  const std::optional<Site> site = findSite(heap, request, rights);
  if (!site) return nullptr;

  if (stitches(heap) && site->missing != 0) {
    const size_t before = reserved_;
    if (Block* block = stitch(heap, request, rights, *site, room)) return block;
    if (reserved_ != before) return nullptr;  // it grew and then found no addresses; the site is out of date
  }
  if (site->missing > room) return nullptr;

  const Extent extent{site->run.extent.begin, request.size};
  size_t missing = site->missing;
  for (Block* block = site->run.first; block && block->address < extent.end(); block = block->next) {
    if (block->state != BlockState::Hole) continue;
    const size_t bytes = std::min(block->size, roundUp(extent.end() - block->address, granule_));
    missing -= bytes;
    const size_t before = reserved_;
    block = fill(block, bytes, request, room - missing);
    if (!block) return nullptr;
    room -= reserved_ - before;
  }
  if (Block* block = packing_.active() ? takePacked(request) : nullptr) return block;
  return seize(heap, site->run.first, extent, lane);
}

// It waits for no stream. A small block goes into a gap that no large one could use.
Block* Cache::takePacked(const Request& request) {
  Heap& heap = request.pool->large;
  if (!stitches(heap)) return nullptr;
  Lane& lane = *request.lane;
  if (request.size <= kLargestSmall) {
    Block* gap = heap.bestFit(lane, request.size);
    return gap && gap->size <= kLargestSmall ? heap.cut(gap, {gap->address, request.size}) : nullptr;
  }
  findRuns(heap, {lane, false, false, true}, false);
  // Its share of aliases outlasts that of stitch(), so that memory runs out, and clears them, before it ends.
  const std::vector<Extent> sources = packing_.place(runs_, request.size, mayMap(0, 2 * kMostRations));
  if (sources.size() == 1) return heap.cut(runAround(sources[0].begin).first, sources[0]);
  const std::optional<Window> window =
      sources.empty() ? std::nullopt : aliases_.create(sources, request.size);
  return window ? seize(heap, *window, request) : nullptr;
}

bool Cache::mayMap(size_t pages, size_t rations) const {
  return aliases_.calls() + pages < rations * (reserved_ / kBytesPerAliasCall);
}

Block* Cache::takeSegment(const Request& request, size_t allowance) {
  Heap& heap = request.pool->heapFor(request.size);
  const size_t size = segmentSize(request.size);
  const Address address = size <= allowance ? sourceOf(*request.pool).allocateSegment(size) : 0;
  if (address == 0) return nullptr;
  Block* block = heap.addRange({address, size}, false, rangeSerial_++, *request.lane);
  countRange(heap, &Counter::add);
  account(heap, Action::SegmentAllocate, block->extent(), *request.lane);
  return heap.cut(block, {address, request.pool->splits ? request.size : size});
}

// The place where the request needs the fewest new pages, in a new range if no other has room.
std::optional<Cache::Site> Cache::findSite(Heap& heap, const Request& request, const Rights& rights) {
  findRuns(heap, rights, true);
  std::optional<Site> best;
  for (const Run& run : runs_) {
    if (run.extent.size < request.size) continue;
    const Address end = run.extent.begin + request.size;
    size_t missing = 0;
    for (const Block* block = run.first; block && block->address < end; block = block->next) {
      if (block->state != BlockState::Hole) continue;
      missing += std::min(block->size, roundUp(end - block->address, granule_));
    }
    if (!best || std::pair(missing, run.extent.size) < std::pair(best->missing, best->run.extent.size)) {
      best = Site{run, missing};
    }
  }
  if (best) return best;

  // A program may have thousands of private pools, so theirs start small and grow geometrically.
  const size_t least = roundUp(request.size, granule_);
  size_t size = heap.small() ? kGiB : 2 * device_.memory().total;
  if (!heap.pool().isDefault()) {
    const size_t previous = heap.ranges().empty() ? 0 : heap.ranges().back().extent.size;
    size = std::min(size, std::max(kGiB, 4 * std::max(least, previous)));
  }
  size = std::max(least, roundUp(size, granule_));
  Address begin = device_.reserve(size);
  if (begin == 0) begin = device_.reserve(size = least);
  if (begin == 0) return std::nullopt;
  Block* hole = heap.addRange({begin, size}, true, rangeSerial_++, *request.lane);
  countRange(heap, &Counter::add);
  return Site{{hole, hole->extent()}, least};
}

// Every joint in an alias must fall on the edge of a page, so only the two ends can use part of one.
std::vector<Extent> Cache::stitchable() const {
  std::vector<Extent> sources{{}};
  std::vector<Extent> tails;
  for (const Run& run : runs_) {
    const Extent whole = pages_.inside(run.extent);
    if (whole.size != 0) sources.push_back(whole);
    const auto [head, tail] = pages_.ends(run.extent);
    if (head.size > sources.front().size) sources.front() = head;
    if (tail.size != 0) tails.push_back(tail);
  }
  std::ranges::stable_sort(sources.begin() + 1, sources.end(), std::greater(), &Extent::size);
  // No page may appear twice, or a later window could show the same bytes twice.
  std::erase_if(tails,
                [&](const Extent& tail) { return pages_.around(tail).end() == sources.front().end(); });
  if (!tails.empty()) sources.push_back(std::ranges::max(tails, {}, &Extent::size));
  if (sources.front().size == 0) sources.erase(sources.begin());
  return sources;
}

Block* Cache::stitch(Heap& heap, const Request& request, const Rights& rights, const Site& site,
                     size_t room) {
  if (!mayMap(request.size / packing_.pageSize(request.size), kMostRations)) return nullptr;
  const size_t ration = reserved_ / kBytesPerAliasCall;
  const double spent = std::min(1.0, static_cast<double>(aliases_.calls()) / static_cast<double>(ration));
  const double tolerated = (1 + std::lerp(kIdleShareAtFirst, kIdleShareAtLast, spent)) *
                           static_cast<double>(std::max(mostLiveBytes_, liveBytes_ + request.size));
  if (site.missing <= room && static_cast<double>(reserved_ + site.missing) <= tolerated) return nullptr;

  findRuns(heap, rights, false);
  std::vector<Extent> sources = stitchable();
  const size_t lacking = roundUp(request.size - std::min(request.size, totalSize(sources)), granule_);
  if (lacking >= site.missing || lacking > room) return nullptr;

  if (lacking != 0) {
    Block* hole = firstHole(site.run.first);
    if (hole->size < lacking || !fill(hole, lacking, request, room)) return nullptr;
    findRuns(heap, rights, false);
    sources = stitchable();
  }
  const std::optional<Window> window = aliases_.create(sources, request.size);
  return window ? seize(heap, *window, request) : nullptr;
}

// Returns the free block that now covers the start of the hole.
Block* Cache::fill(Block* hole, size_t bytes, const Request& request, size_t room) {
  Heap& heap = *hole->heap;
  Lane& lane = *request.lane;
  const size_t page = heap.small() ? granule_ : packing_.pageSize(request.size);
  bytes = std::max(bytes,
                   std::min({hole->size, page, roundUp(kLeastGrowth, granule_), room / granule_ * granule_}));
  const Extent extent{hole->address, bytes};
  if (!pages_.back(extent, page)) return nullptr;
  account(heap, Action::Map, extent, lane);
  return heap.fillHole(hole, bytes, lane);
}

bool Cache::hasIdleMemory(Pool& pool) const {
  if (pool.isDefault() && aliases_.calls() != 0) return true;
  std::vector<Run> runs;
  const auto releasable = [&](const Run& run) {
    const Range& range = *run.first->range;
    return range.growing ? pages_.inside(run.extent).size != 0 : run.extent.size == range.extent.size;
  };
  return std::ranges::any_of(pool.heaps(), [&](const Heap* heap) {
    heap->findRuns(isFree, runs);
    return !heap->pending().empty() || std::ranges::any_of(runs, releasable) ||
           std::ranges::any_of(heap->ranges(), isEmpty);
  });
}

void Cache::release(Pool& pool) {
  if (pool.isDefault()) {
    aliases_.trim();
    packing_.released();
    mostLiveBytes_ = liveBytes_;
  }
  for (Heap* heap : pool.heaps()) {
    for (auto next = heap->ranges().begin(); next != heap->ranges().end();) {
      Range& range = *next++;
      if (range.growing) {
        releasePages(*heap, range);
        if (!isEmpty(range)) continue;
        pages_.unreserveLater(range.extent);
      } else {
        const Block* block = range.first;
        while (block && block->state == BlockState::Free) block = block->next;
        if (block) continue;
        // Observers hear first: NCCL must deregister a segment while it still exists.
        heap->give(heap->cut(range.first, range.extent));
        ledger_.tell(Action::SegmentFree, range.extent, range.first->lane->stream, pool.id);
        sourceOf(pool).freeSegment(range.extent.begin);
        account(*heap, Action::SegmentFree, range.extent, *range.first->lane);
      }
      countRange(*heap, &Counter::remove);
      heap->removeRange(range);
    }
  }
}

void Cache::releasePages(Heap& heap, Range& range) {
  heap.findRuns([&](const Block& block) { return isFree(block) && block.range == &range; }, runs_);
  for (const Run& run : runs_) {
    const Extent extent = pages_.inside(run.extent);
    if (extent.size == 0) continue;
    account(heap, Action::Unmap, extent, *run.first->lane);
    heap.makeHole(heap.cut(run.first, extent));
    pages_.discard(extent);
  }
}

void Cache::account(Heap& heap, Action action, Extent extent, const Lane& lane) {
  const bool adds = action == Action::Map || action == Action::SegmentAllocate;
  reserved_ = adds ? reserved_ + extent.size : reserved_ - extent.size;
  (adds ? ledger_.stats.tallies.deviceAllocations : ledger_.stats.tallies.deviceFrees)++;
  const auto change = [&](Counter& counter) {
    adds ? counter.add(extent.size) : counter.remove(extent.size);
  };
  ledger_.update(heap.small(), [&](Counters& counters) { change(counters.reservedBytes); });
  if (!heap.pool().isDefault()) {
    PoolReserved& pool = ledger_.stats.privatePools[heap.pool().id];
    change(pool.all);
    change(heap.small() ? pool.small : pool.large);
  }
  if (action != Action::SegmentFree) ledger_.tell(action, extent, lane.stream, heap.pool().id);
}

void Cache::countRange(const Heap& heap, void (Counter::*change)(size_t)) {
  ledger_.update(heap.small(), [&](Counters& counters) { (counters.segments.*change)(1); });
}

void Cache::regrant() {
  pages_.regrant();
  aliases_.regrant();
}

}  // namespace shardwright::allocator
