// The private pools of MemPool and of CUDA graphs: their users, routing, and checkpoints.
#include "allocator/device_allocator.h"

namespace shardwright::allocator {
namespace {

std::string nameOf(PoolId id) {
  return "pool (" + std::to_string(id.first) + ", " + std::to_string(id.second) + ")";
}

std::vector<const Block*> liveBlocks(Pool& pool) {
  std::vector<const Block*> blocks;
  for (const Heap* heap : pool.heaps()) {
    for (const Range& range : heap->ranges()) {
      for (const Block* block = range.first; block; block = block->next) {
        if (block->state == BlockState::Live) blocks.push_back(block);
      }
    }
  }
  return blocks;
}

bool isBacked(const std::vector<SegmentView>& segments, Extent extent) {
  return std::ranges::any_of(segments, [&](const SegmentView& segment) {
    return segment.extent.begin <= extent.begin && extent.end() <= segment.extent.end();
  });
}

}  // namespace

Pool& DeviceAllocator::privatePool(PoolId id) {
  const auto found = pools_.find(id);
  if (found == pools_.end() || found->second.users == 0) {
    throw std::invalid_argument(nameOf(id) + " does not exist; keep its MemPool or CUDA graph alive");
  }
  return found->second;
}

void DeviceAllocator::retainPool(PoolId id, std::shared_ptr<SegmentSource> source) {
  if (id == kDefaultPool)
    throw std::invalid_argument("pool (0, 0) is the default pool; pass a private pool's id");
  const Lock lock(mutex_);
  const auto [entry, created] = pools_.try_emplace(id, id);
  if (created) entry->second.source = std::move(source);
  entry->second.users++;
}

void DeviceAllocator::releasePool(PoolId id) {
  const Lock lock(mutex_);
  Pool& pool = privatePool(id);
  if (--pool.users != 0) return;
  pool.lendsOnOom = false;
  ordered_.dropGraphs(id);
}

int DeviceAllocator::poolUsers(PoolId id) {
  const Lock lock(mutex_);
  const auto found = pools_.find(id);
  return found == pools_.end() ? 0 : found->second.users;
}

void DeviceAllocator::setLendsOnOom(PoolId id, bool lends) {
  const Lock lock(mutex_);
  if (lends || poolUsers(id) != 0)
    privatePool(id).lendsOnOom = lends;  // ~MemPool clears it after its release
}

void DeviceAllocator::setNoSplit(PoolId id) {
  const Lock lock(mutex_);
  privatePool(id).splits = false;
}

uint64_t DeviceAllocator::beginRouting(PoolId id, std::function<bool(Stream)> filter, StreamRef origin) {
  const Lock lock(mutex_);
  retainPool(id);
  const Capture capture{++captures_, id, origin};
  routes_.push_back({capture, std::move(filter)});
  lanes_.watch(origin.handle);
  if (options_.mode == Mode::Async) ordered_.beginCapture(capture);
  return capture.id;
}

void DeviceAllocator::endRouting(PoolId id) {
  const Lock lock(mutex_);
  const auto route = std::find_if(routes_.rbegin(), routes_.rend(),
                                  [&](const Route& candidate) { return candidate.capture.pool == id; });
  if (route == routes_.rend()) throw std::invalid_argument("no allocations are being sent to " + nameOf(id));
  const Capture capture = route->capture;
  routes_.erase(std::next(route).base());
  lanes_.unwatch(capture.origin.handle);
  if (options_.mode == Mode::Async) {
    const size_t unfreed = ordered_.endCapture(capture);
    if (unfreed != 0 && !options_.autoFreeOnLaunch) unfreed_[capture.id] = unfreed;
  }
  try {
    settle();
  } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch): the next allocation retries
  }
}

size_t DeviceAllocator::unfreedIn(uint64_t capture) {
  const Lock lock(mutex_);
  const auto found = unfreed_.find(capture);
  return found == unfreed_.end() ? 0 : found->second;
}

std::vector<SavedBlock> DeviceAllocator::checkpoint(PoolId id) {
  const Lock lock(mutex_);
  Pool& pool = privatePool(id);
  if (ordered_.hasGraphMemory(id)) {
    throw std::invalid_argument(nameOf(id) +
                                " holds allocations that are nodes of a graph, which cannot be checkpointed; "
                                "allocate from it once before its first capture, or use caching mode");
  }
  pool.pinned = true;
  std::vector<SavedBlock> saved;
  for (const Block* block : liveBlocks(pool)) {
    saved.push_back(
        {block->extent(), block->requested, {block->lane->stream, block->lane->lasting}, block->context});
  }
  return saved;
}

std::vector<Address> DeviceAllocator::restore(PoolId id, const std::vector<SavedBlock>& blocks) {
  const Lock lock(mutex_);
  Pool& pool = privatePool(id);
  if (lanes_.anyCapturing()) {
    throw std::invalid_argument(
        "a checkpoint cannot be restored during a graph capture; end the capture first");
  }
  const std::vector<SegmentView> segments = snapshot(id);
  if (!std::ranges::all_of(blocks,
                           [&](const SavedBlock& block) { return isBacked(segments, block.extent); })) {
    throw std::invalid_argument("the checkpoint names memory that " + nameOf(id) + " no longer has");
  }

  // The one call that can fail comes first. After it no use is pending, so each free below is immediate.
  const std::vector<const Block*> live = liveBlocks(pool);
  const bool recorded = std::ranges::any_of(live, [](const Block* block) { return !block->uses.empty(); });
  if (recorded || !pool.small.pending().empty() || !pool.large.pending().empty()) lanes_.synchronize();
  std::vector<Address> freed;
  for (const Block* block : live) {
    freed.push_back(block->address);
    cache_.free(block->address, {});
  }
  cache_.settleIdle(pool);

  for (const SavedBlock& saved : blocks) {
    const Request request{saved.extent.size, saved.requested, &lanes_.of(saved.stream), &pool};
    Block* block = cache_.takeAt(request, saved.extent.begin, true);
    require(block != nullptr, "a checkpoint's blocks do not overlap");
    cache_.activate(block, request, saved.context);
  }
  return freed;
}

}  // namespace shardwright::allocator
