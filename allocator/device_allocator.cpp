// Allocating, freeing, and recovering when memory runs out.
#include "allocator/device_allocator.h"
#include "support/text.h"

namespace shardwright::allocator {

using support::formatBytes;

DeviceAllocator::DeviceAllocator(Device& device, const Options& options, std::function<void()> reclaim)
    : device_(device),
      options_(options),
      reclaim_(std::move(reclaim)),
      capacity_(device.memory().total),
      lanes_(device),
      cache_(device, options, lanes_, ledger_),
      ordered_(device, lanes_, ledger_),
      defaultPool_(pools_.try_emplace(kDefaultPool, kDefaultPool).first->second) {}

// Sets `capture` if the allocation is to become a node of a graph.
Request DeviceAllocator::route(size_t bytes, StreamRef stream, std::optional<Capture>& capture) {
  constexpr size_t kLargestRequest = size_t{1} << 60U;  // keeps sums of sizes from overflowing
  if (bytes > kLargestRequest) failOutOfMemory(bytes);
  Lane& lane = lanes_.of(stream);
  lane.allocates = true;
  Request request{roundUp(bytes, kAlignment), bytes, &lane, &defaultPool_};
  for (auto route = routes_.rbegin(); route != routes_.rend(); ++route) {
    if (!route->filter(stream.handle)) continue;
    Pool& pool = pools_.at(route->capture.pool);
    request.pool = &pool;
    if (!lanes_.capturing(lane)) {
      pool.usedEagerly = true;
    } else if (options_.mode == Mode::Async && !pool.usedEagerly && !pool.source) {
      // Not so in a pool that also serves eager code, as torch.compile's does: it checkpoints its blocks.
      capture = route->capture;
    } else {
      pool.pinned = true;
    }
    break;
  }
  return request;
}

Receipt DeviceAllocator::allocate(size_t bytes, StreamRef stream, Context context) {
  if (bytes == 0) return {};
  std::unique_lock lock(mutex_);
  for (bool reclaimed = !reclaim_;; reclaimed = true) {
    std::optional<Capture> capture;
    const Request request = route(bytes, stream, capture);
    const bool async = options_.mode == Mode::Async && (capture || request.pool == &defaultPool_);
    if (!async) {
      Block* block = cache_.takeCached(request);
      if (block) return receipt(cache_.activate(block, request, std::move(context)), block->size);
    }
    Address address = reclaimed || async ? obtain(request, capture, async, context) : 0;
    if (address == 0 && reclaimed) address = recover(request, capture, async, context);
    if (address != 0) return receipt(address, async ? request.size : cache_.find(address)->size);
    lock.unlock();
    reclaim_();
    lock.lock();
  }
}

// Asks the driver for memory. 0 if there is none.
Address DeviceAllocator::obtain(const Request& request, const std::optional<Capture>& capture, bool async,
                                Context& context) {
  if (!async) {
    Block* block = request.urgent ? cache_.takeCached(request) : nullptr;
    if (!block) block = cache_.takeNew(request, allowance());
    return block ? cache_.activate(block, request, std::move(context)) : 0;
  }
  if (request.size > allowance()) return 0;
  const size_t budget = std::min(limit_, capacity_);
  const size_t share =
      request.urgent ? 0 : static_cast<size_t>(options_.throttle * static_cast<double>(budget));
  return ordered_.allocate(request.size, request.requested, *request.lane, capture,
                           share - std::min(share, cache_.reserved()), context);
}

// From the cheapest remedy to the dearest: waits on the device, then a wait on the host, then other pools.
Address DeviceAllocator::recover(Request request, const std::optional<Capture>& capture, bool async,
                                 Context& context) {
  request.urgent = true;
  if (const Address address = obtain(request, capture, async, context)) return address;
  if (!lanes_.capturing(*request.lane) && releaseIdle(kDefaultPool, request.pool)) {
    ledger_.stats.tallies.retries++;
    if (const Address address = obtain(request, capture, async, context)) return address;
  }
  if (request.pool == &defaultPool_ && !async) {
    for (auto& [id, pool] : pools_) {
      request.pool = &pool;
      Block* block = pool.lendsOnOom ? cache_.takeCached(request) : nullptr;
      if (block) return cache_.activate(block, request, std::move(context));
    }
  }
  failOutOfMemory(request.requested);
}

void DeviceAllocator::failOutOfMemory(size_t bytes) {
  ledger_.stats.tallies.outOfMemory++;
  ordered_.measure();
  const Stats& stats = ledger_.stats;
  const MemoryInfo memory = device_.memory();
  std::string message = "Tried to allocate " + formatBytes(bytes) + ". The allocator holds " +
                        formatBytes(stats.live()) + " live, " + formatBytes(stats.cached()) + " cached and " +
                        formatBytes(stats.pending()) + " pending. The device has " +
                        formatBytes(memory.free) + " free of " + formatBytes(memory.total) + ". ";
  if (limit_ < memory.total) {
    message += "The memory fraction allows " + formatBytes(limit_) +
               ": try raising it with torch.cuda.set_per_process_memory_fraction. ";
  }
  if (lanes_.anyCapturing()) {
    message += "Nothing can be released during a graph capture: try torch.cuda.empty_cache() before it. ";
  } else if (pools_.size() > 1 && stats.cached() > 0) {
    message += "CUDA graphs and MemPools keep their cache: try deleting those no longer needed. ";
  }
  const size_t others = memory.total - std::min(memory.total, memory.free + stats.reserved());
  if (others > memory.total / 8) {
    message += "Other processes and libraries hold " + formatBytes(others) + ": try stopping them. ";
  }
  throw OutOfMemory(message + "Try a smaller batch, activation checkpointing, or sharding over more devices.",
                    memory);
}

Receipt DeviceAllocator::allocateAt(Address address, size_t bytes, StreamRef stream, Context context) {
  if (bytes == 0) return {};
  const Lock lock(mutex_);
  std::optional<Capture> capture;
  const Request request = route(bytes, stream, capture);
  cache_.settle(*request.pool);
  Block* block = address % kAlignment == 0 ? cache_.takeAt(request, address, false) : nullptr;
  if (!block) {
    throw std::invalid_argument("the " + formatBytes(bytes) +
                                " at the requested address are not free for this stream in the current pool; "
                                "free the tensor that was there, and use its stream and its MemPool");
  }
  return receipt(cache_.activate(block, request, std::move(context)), request.size);
}

Receipt DeviceAllocator::free(Address address, const Context& context) {
  const Lock lock(mutex_);
  size_t size = cache_.free(address, context);
  if (size == 0) size = ordered_.free(address, context);
  return receipt(address, size);
}

void DeviceAllocator::recordStream(Address address, StreamRef stream) {
  const Lock lock(mutex_);
  const auto record = [&](auto& block) {
    if (block.lane->stream != stream.handle) addUse(block.uses, lanes_.of(stream));
  };
  if (Block* block = cache_.find(address)) {
    record(*block);
  } else if (StreamOrdered::Allocation* allocation = ordered_.find(address)) {
    record(*allocation);
  }
}

void DeviceAllocator::emptyCache(PoolId only) {
  const Lock lock(mutex_);
  releaseIdle(only, nullptr);
}

// False if a capture forbids it. The whole device is synchronized, not just the streams seen here:
// programs count on freed memory staying mapped while a stream that they never recorded reads it.
bool DeviceAllocator::releaseIdle(PoolId only, const Pool* needy) {
  if (lanes_.anyCapturing()) return false;
  const bool everything = only == kDefaultPool;
  const auto abandoned = [&](const Pool& pool) { return pool.users == 0 && (everything || pool.id == only); };
  const auto chosen = [&](const Pool& pool) { return abandoned(pool) || (&pool == needy && !pool.pinned); };
  const bool trims = everything && ordered_.used();
  const auto hasWork = [&](auto& entry) {
    return chosen(entry.second) && cache_.hasIdleMemory(entry.second);
  };
  if (trims || std::ranges::any_of(pools_, hasWork)) {
    ordered_.settle();
    lanes_.synchronize();
    ledger_.stats.tallies.synchronizations++;
    for (auto& [id, pool] : pools_) cache_.settleIdle(pool);
    for (auto& [id, pool] : pools_) {
      if (chosen(pool)) cache_.release(pool);
    }
    if (trims) ordered_.trim();
  }
  std::erase_if(pools_, [&](const auto& entry) {
    const Pool& pool = entry.second;
    const bool routed =
        std::ranges::any_of(routes_, [&](const Route& r) { return r.capture.pool == pool.id; });
    return !pool.isDefault() && abandoned(pool) && !routed && pool.small.ranges().empty() &&
           pool.large.ranges().empty();
  });
  cache_.sweep();
  return true;
}

void DeviceAllocator::setLimit(size_t bytes) {
  const Lock lock(mutex_);
  limit_ = bytes;
}

void DeviceAllocator::addPeer(int peer) {
  const Lock lock(mutex_);
  device_.addPeer(peer);
  cache_.regrant();
}

size_t DeviceAllocator::allowance() const {
  return limit_ - std::min(limit_, cache_.reserved() + ordered_.live());
}

Receipt DeviceAllocator::receipt(Address address, size_t size) const {
  const Stats& stats = ledger_.stats;
  return {address, size, stats.live(), std::max(stats.reserved(), stats.live())};
}

void DeviceAllocator::settle() {
  for (auto& [id, pool] : pools_) cache_.settle(pool);
  ordered_.settle();
}

Stats DeviceAllocator::stats() {
  const Lock lock(mutex_);
  settle();
  ordered_.measure();
  return ledger_.stats;
}

void DeviceAllocator::resetPeaks() {
  const Lock lock(mutex_);
  ordered_.measure();
  ledger_.stats.forEach(&Counter::resetPeak);
  std::erase_if(ledger_.stats.privatePools, [&](const auto& entry) { return !pools_.contains(entry.first); });
}

void DeviceAllocator::resetTotals() {
  const Lock lock(mutex_);
  ordered_.measure();
  ledger_.stats.forEach(&Counter::resetTotals);
  ledger_.stats.tallies = {};
}

size_t DeviceAllocator::largestFree() {
  const Lock lock(mutex_);
  if (options_.mode == Mode::Caching) return cache_.largestFree(defaultPool_);
  const size_t held = ordered_.used() ? device_.poolBytes() : 0;
  return held - std::min(held, ordered_.live() + ordered_.pending());
}

std::vector<SegmentView> DeviceAllocator::snapshot(std::optional<PoolId> only) {
  const Lock lock(mutex_);
  settle();
  std::vector<SegmentView> segments;
  for (auto& [id, pool] : pools_) {
    if (!only || id == *only) cache_.view(pool, segments);
  }
  ordered_.view(only, segments);
  std::ranges::sort(segments, {}, [](const SegmentView& segment) { return segment.extent.begin; });
  return segments;
}

std::optional<Backing> DeviceAllocator::backing(Address address) {
  const Lock lock(mutex_);
  if (const Block* block = cache_.find(address)) return cache_.backing(*block);
  const StreamOrdered::Allocation* allocation = ordered_.find(address);
  if (!allocation) return std::nullopt;
  return Backing{allocation->capture ? Backing::Kind::Graph : Backing::Kind::Pool, allocation->extent, {}};
}

std::optional<SegmentView> DeviceAllocator::describe(Address address) {
  const Lock lock(mutex_);
  const auto view = [](Extent extent, PoolId pool, const auto& block) {
    const BlockView only{extent.size, block.requested, BlockState::Live, block.context};
    return SegmentView{extent, block.lane->stream, pool, extent.size <= kLargestSmall, false, 0, {only}};
  };
  if (const Block* block = cache_.find(address)) return view(block->extent(), block->heap->pool().id, *block);
  if (const auto* allocation = ordered_.find(address))
    return view(allocation->extent, allocation->pool(), *allocation);
  return std::nullopt;
}

void DeviceAllocator::listen(std::function<void(const Happening&)> listener) {
  const Lock lock(mutex_);
  ledger_.listener = std::move(listener);
}

void DeviceAllocator::verify() {
  const Lock lock(mutex_);
  Cache::Totals totals;
  for (auto& [id, pool] : pools_) cache_.verify(pool, totals);
  cache_.verify(totals);
  const Stats& stats = ledger_.stats;
  require(stats.live() == totals.live + ordered_.live(), "the statistics count the live bytes");
  require(stats.pending() == totals.pending + ordered_.pending(), "the statistics count the pending bytes");
  require(ordered_.used() || stats.reserved() == totals.reserved, "the statistics count the reserved bytes");
  require(stats.all.liveBytes.current == stats.small.liveBytes.current + stats.large.liveBytes.current,
          "small and large blocks add up");
}

}  // namespace shardwright::allocator
