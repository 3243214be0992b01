// Taking blocks from the cache and putting them back.
#include "allocator/cache.h"

#include <numeric>
#include <tuple>

namespace shardwright::allocator {
namespace {

template <typename Visit>
void forEachIn(Block* from, Extent extent, const Visit& visit) {
  for (Block* block = from; block && block->address < extent.end(); block = block->next) {
    if (block->end() > extent.begin) visit(*block);
  }
}

bool hasUnmarkedUse(const Block& block) { return std::ranges::count(block.uses, 0, &Use::mark) != 0; }

bool endsAtHole(const Run& run) {
  const Block* block = run.first;
  while (block && block->address < run.extent.end()) block = block->next;
  return block && block->state == BlockState::Hole;
}

}  // namespace

Cache::Cache(Device& device, const Options& options, Lanes& lanes, Ledger& ledger)
    : device_(device),
      options_(options),
      lanes_(lanes),
      ledger_(ledger),
      granule_(options.virtualMemory ? device.granule() : 0),
      pages_(device),
      aliases_(device, pages_),
      packing_(pages_, granule_) {}

Block* Cache::takeCached(const Request& request) {
  Pool& pool = *request.pool;
  settle(pool);
  Heap& heap = pool.heapFor(request.size);
  if (stitches(heap)) packing_.observe(heap, liveBytes_, request.size);
  if (Block* block = packing_.active() ? takePacked(request) : nullptr) return block;
  if (Block* block = heap.bestFit(*request.lane, request.size)) {
    return heap.cut(block, {block->address, pool.splits ? request.size : block->size});
  }
  return pool.splits ? takeNeighbours(request) : nullptr;
}

Block* Cache::takeNeighbours(const Request& request) {
  Heap& heap = request.pool->heapFor(request.size);
  findRuns(heap, rightsOf(request), false);
  const Run* best = nullptr;
  std::tuple<bool, bool, size_t> leastCost;
  for (const Run& run : runs_) {
    if (run.extent.size < request.size) continue;
    const std::tuple cost{needsWait(run, request.size, *request.lane), endsAtHole(run), run.extent.size};
    if (!best || cost < leastCost) {
      best = &run;
      leastCost = cost;
    }
  }
  if (best) return seize(heap, best->first, {best->extent.begin, request.size}, *request.lane);

  if (!stitches(heap)) return nullptr;
  const std::optional<Window> window = aliases_.find(runs_, request.size);
  return window ? seize(heap, *window, request) : nullptr;
}

Block* Cache::takeAt(const Request& request, Address address, bool anyLane) {
  const Extent extent{address, request.size};
  for (Heap* heap : request.pool->heaps()) {
    heap->findRuns(
        [&](const Block& block) {
          return block.state == BlockState::Free && (anyLane || block.lane == request.lane);
        },
        runs_);
    for (const Run& run : runs_) {
      if (run.extent.begin <= address && extent.end() <= run.extent.end())
        return heap->cut(run.first, extent);
    }
  }
  return nullptr;
}

Cache::Rights Cache::rightsOf(const Request& request) {
  // A captured stream cannot wait for work outside its graph. A graph's pool stays split by stream, since
  // the order in which its graphs will be launched is unknown.
  const bool mayWait = (options_.streamWaits || request.urgent) && !lanes_.capturing(*request.lane);
  const bool mayShare = request.pool->isDefault();
  return {*request.lane, mayWait, mayWait && mayShare && !lanes_.watching() && !lanes_.anyCapturing(),
          mayShare};
}

bool Cache::needsFence(const Block& block, const Lane& lane) const {
  if (block.lane == &lane || block.freedAt <= lanes_.synchronizedAt()) return false;
  return !block.lane->lasting || block.freedAt > lane.fencedAt;
}

bool Cache::accessible(const Block& block, const Rights& rights) const {
  if (block.state == BlockState::Pending) {
    if (!rights.mayWait || hasUnmarkedUse(block)) return false;
  } else if (block.state != BlockState::Free) {
    return false;
  }
  if (block.lane == &rights.lane) return true;
  return rights.mayShare && (!needsFence(block, rights.lane) || (rights.mayFence && block.lane->lasting));
}

void Cache::findRuns(Heap& heap, const Rights& rights, bool withHoles) {
  heap.findRuns(
      [&](const Block& block) {
        return block.state == BlockState::Hole ? withHoles : accessible(block, rights);
      },
      runs_);
  std::ranges::sort(runs_, {}, [](const Run& run) { return run.extent.begin; });
}

const Run& Cache::runAround(Address address) const {
  return *std::ranges::upper_bound(runs_, address, {}, [](const Run& run) { return run.extent.end(); });
}

bool Cache::needsWait(const Run& run, size_t size, const Lane& lane) const {
  bool waits = false;
  forEachIn(run.first, {run.extent.begin, size}, [&](const Block& block) {
    waits = waits || needsFence(block, lane) ||
            !std::ranges::all_of(block.uses, [&](const Use& use) { return lanes_.follows(lane, use); });
  });
  return waits;
}

// All driver calls happen here, before any block changes, so that a failure leaves the heap as it was.
void Cache::await(Block* from, Extent extent, Lane& lane) {
  forEachIn(from, extent, [&](const Block& block) {
    if (needsFence(block, lane)) lanes_.fence(lane);
    for (const Use& use : block.uses) lanes_.wait(lane, use);
  });
}

Block* Cache::seize(Heap& heap, Block* from, Extent extent, Lane& lane) {
  await(from, extent, lane);
  forEachIn(from, extent, [&](Block& block) {
    if (block.state != BlockState::Pending) return;
    complete(block, {});
    heap.endPending(&block, lane, lanes_.tick());
  });
  return heap.cut(from, extent);
}

Block* Cache::seize(Heap& heap, const Window& window, const Request& request) {
  Lane& lane = *request.lane;
  for (const Extent& source : window.sources) await(runAround(source.begin).first, source, lane);

  Stitched& stitched = aliases_.blocks()[window.address];
  stitched.parts.resize(window.sources.size());
  std::vector<size_t> order(window.sources.size());
  std::iota(order.begin(), order.end(), 0);
  // Highest first, as cutting the start of a run invalidates the run.
  std::ranges::sort(order, std::greater(), [&](size_t i) { return window.sources[i].begin; });
  for (const size_t i : order) {
    Block* part = seize(heap, runAround(window.sources[i].begin).first, window.sources[i], lane);
    part->state = BlockState::Lent;
    part->lane = &lane;
    stitched.parts[i] = part;
    ledger_.tell(Action::Unmap, part->extent(), lane.stream, kDefaultPool);
  }
  Block& block = stitched.block;
  block.address = window.address;
  block.size = request.size;
  block.heap = &heap;
  block.state = BlockState::Live;
  ledger_.tell(Action::Map, block.extent(), lane.stream, kDefaultPool);
  return &block;
}

Address Cache::activate(Block* block, const Request& request, Context context) {
  block->lane = request.lane;
  block->requested = request.requested;
  block->context = std::move(context);
  live_.insert(block);
  liveBytes_ += block->size;
  mostLiveBytes_ = std::max(mostLiveBytes_, liveBytes_);
  ledger_.allocated(block->heap->small(), block->size, block->requested);
  ledger_.tell(Action::Allocate, {block->address, block->requested}, block->lane->stream,
               block->heap->pool().id, block->context);
  return block->address;
}

size_t Cache::free(Address address, const Context& context) {
  Block* block = live_.remove(address);
  if (!block) return 0;
  const size_t size = block->size;
  liveBytes_ -= size;
  ledger_.freed(block->heap->small(), size);
  ledger_.tell(Action::FreeRequested, {address, block->requested}, block->lane->stream,
               block->heap->pool().id, context ? context : block->context);
  // Only now: ProcessGroupNCCL records a stream before it queues the kernel that uses the block.
  if (!block->uses.empty()) markUses(*block);
  if (block->range) {
    retire(block, context);
  } else {
    unstitch(block, context);
  }
  return size;
}

void Cache::retire(Block* block, const Context& context) {
  block->freedAt = lanes_.tick();
  if (block->uses.empty()) {
    complete(*block, context);
    block->heap->give(block);
  } else {
    block->heap->addPending(block);
  }
}

// The parts go back to the heap at once, and inherit the uses that are still pending.
void Cache::unstitch(Block* block, const Context& context) {
  const auto node = aliases_.blocks().extract(block->address);
  const std::vector<Use> uses = block->uses;
  complete(*block, context);
  ledger_.tell(Action::Unmap, block->extent(), block->lane->stream, kDefaultPool);
  for (Block* part : node.mapped().parts) {
    ledger_.tell(Action::Map, part->extent(), block->lane->stream, kDefaultPool);
    ledger_.activated(false, part->size, 0);
    part->requested = 0;
    part->uses = uses;
    retire(part, {});
  }
}

// A use stays unmarked, and its block withheld, while its stream is captured or if the driver fails.
void Cache::markUses(Block& block) {
  try {
    for (Use& use : block.uses) {
      if (use.mark == 0 && !lanes_.capturing(*use.lane)) use.mark = lanes_.mark(*use.lane);
    }
  } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch): frees run in destructors; settle() retries
  }
  block.heap->pool().hasUnmarkedUses |= hasUnmarkedUse(block);
}

void Cache::complete(Block& block, const Context& context) {
  ledger_.completed(block.heap->small(), block.size, block.requested);
  if (block.requested != 0) {
    ledger_.tell(Action::FreeCompleted, {block.address, block.requested}, block.lane->stream,
                 block.heap->pool().id, context ? context : block.context);
  }
  block.uses.clear();
  block.context.reset();
}

void Cache::settle(Pool& pool) {
  if (pool.small.pending().empty() && pool.large.pending().empty()) return;
  if (std::exchange(pool.hasUnmarkedUses, false)) {
    for (Heap* heap : pool.heaps()) {
      for (Block* block : heap->pending()) markUses(*block);
    }
  }
  lanes_.poll();
  if (std::exchange(pool.settledAt, lanes_.progress()) == lanes_.progress()) return;
  for (Heap* heap : pool.heaps()) {
    heap->givePendingIf([&](Block& block) {
      if (!std::ranges::all_of(block.uses, &Use::over)) return false;
      complete(block, {});
      return true;
    });
  }
}

void Cache::settleIdle(Pool& pool) {
  for (Heap* heap : pool.heaps()) {
    heap->givePendingIf([&](Block& block) {
      complete(block, {});
      return true;
    });
  }
}

}  // namespace shardwright::allocator
