#include "allocator/stream_ordered.h"

namespace shardwright::allocator {

Address StreamOrdered::allocate(size_t size, size_t requested, Lane& lane,
                                const std::optional<Capture>& capture, size_t throttle,
                                const Context& context) {
  if (!capture && pending_ != 0) {
    settle();
    // The pool reuses a block whose free the stream has waited for. Wait for the oldest, and just enough.
    size_t ahead = pending_;
    const Use* enough = nullptr;
    for (const PendingFree& free : inFlight_) {
      if (live_ + ahead + size <= throttle) break;
      ahead -= free.allocation.extent.size;
      enough = &free.use;
    }
    if (enough && !lanes_.capturing(lane)) lanes_.wait(lane, *enough);
  }
  (capture ? usedGraphs_ : usedPool_) = true;
  const Address address = device_.allocateAsync(size, lane.stream);
  if (address == 0) return 0;

  const Allocation& allocation =
      allocations_.emplace(address, Allocation{{address, size}, requested, &lane, capture, {}, context})
          ->second;
  live_ += size;
  ledger_.stats.tallies.deviceAllocations++;
  ledger_.allocated(allocation.small(), size, requested);
  tell(Action::SegmentAllocate, allocation, context);
  tell(Action::Allocate, allocation, context);
  return address;
}

void StreamOrdered::tell(Action action, const Allocation& allocation, const Context& context) {
  const bool ofSegment = action == Action::SegmentAllocate || action == Action::SegmentFree;
  const Extent extent{allocation.extent.begin, ofSegment ? allocation.extent.size : allocation.requested};
  ledger_.tell(action, extent, allocation.lane->stream, allocation.pool(), context,
               allocation.capture.has_value());
}

StreamOrdered::Allocation* StreamOrdered::find(Address address) {
  const auto found = allocations_.find(address);
  return found == allocations_.end() ? nullptr : &found->second;
}

size_t StreamOrdered::free(Address address, const Context& context) {
  auto node = allocations_.extract(address);
  if (!node) return 0;
  Allocation& allocation = node.mapped();
  const size_t size = allocation.extent.size;
  if (context) allocation.context = context;
  live_ -= size;
  pending_ += size;
  ledger_.freed(allocation.small(), size);
  tell(Action::FreeRequested, allocation, allocation.context);
  if (const auto twin = allocations_.find(address); twin != allocations_.end()) {
    // The last holder frees the address, on behalf of the later allocation.
    const bool later =
        !allocation.capture || (twin->second.capture && twin->second.capture->id < allocation.capture->id);
    if (later) std::swap(twin->second.capture, allocation.capture);
    complete(allocation);
  } else {
    dispose(allocation);
  }
  return size;
}

void StreamOrdered::dispose(Allocation& allocation) {
  try {
    const auto graphs = allocation.capture ? graphs_.find(allocation.pool()) : graphs_.end();
    if (allocation.capture && recording(*allocation.capture)) return freeInGraph(allocation);
    if (graphs != graphs_.end()) return graphs->second.leftovers.push_back(std::move(allocation));

    // A capture may not free memory from outside its graph, and the graph may still use that memory.
    const bool duringCapture = (allocation.capture || lanes_.watching()) && lanes_.anyCapturing();
    if (!duringCapture) {
      if (allocation.capture) lanes_.synchronize();  // its graph may have been launched on any stream
      return freeAfterUses(allocation);
    }
  } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch): frees run in destructors; settle() retries
  }
  postponed_.push_back(std::move(allocation));
}

bool StreamOrdered::recording(const Capture& capture) const {
  const auto graphs = graphs_.find(capture.pool);
  return graphs != graphs_.end() && std::ranges::count(graphs->second.recording, capture.id) != 0 &&
         device_.capturing(capture.origin.handle);
}

// On the capture's first stream: a node on any other, if that has been joined already, would be left
// dangling, and PyTorch tells the allocator of a capture's end too late to join it again.
void StreamOrdered::freeInGraph(Allocation& allocation) {
  Lane& origin = lanes_.of(allocation.capture->origin);
  lanes_.order(origin, *allocation.lane);
  for (const Use& use : allocation.uses) {
    if (lanes_.capturing(*use.lane)) lanes_.order(origin, *use.lane);
  }
  device_.freeAsync(allocation.extent.begin, origin.stream);
  complete(allocation);
}

void StreamOrdered::freeAfterUses(Allocation& allocation) {
  if (allocation.uses.empty()) {
    device_.freeAsync(allocation.extent.begin, allocation.lane->stream);
    return complete(allocation);
  }
  // A stream of its own does the waiting, so that none of the program's is held up.
  if (!freeLane_) freeLane_ = &lanes_.of({device_.createStream(), true});
  lanes_.order(*freeLane_, *allocation.lane);
  for (const Use& use : allocation.uses) lanes_.order(*freeLane_, *use.lane);
  device_.freeAsync(allocation.extent.begin, freeLane_->stream);
  try {
    const Use use{freeLane_, lanes_.mark(*freeLane_)};
    inFlight_.push_back({std::move(allocation), use});
  } catch (const DeviceError&) {
    complete(allocation);  // the free is in order; only the throttle loses sight of it
  }
}

void StreamOrdered::complete(const Allocation& allocation) {
  const Extent extent = allocation.extent;
  pending_ -= extent.size;
  ledger_.stats.tallies.deviceFrees++;
  ledger_.completed(allocation.small(), extent.size, allocation.requested);
  tell(Action::FreeCompleted, allocation, allocation.context);
  tell(Action::SegmentFree, allocation, {});
}

size_t StreamOrdered::endCapture(const Capture& capture) {
  Graphs& graphs = graphs_[capture.pool];
  std::erase(graphs.recording, capture.id);
  const auto belongs = [&](const Allocation& allocation) {
    return allocation.capture && allocation.capture->id == capture.id;
  };
  return std::ranges::count_if(allocations_, [&](const auto& entry) { return belongs(entry.second); }) +
         std::ranges::count_if(graphs.leftovers, belongs) + std::ranges::count_if(postponed_, belongs);
}

void StreamOrdered::dropGraphs(PoolId pool) {
  auto node = graphs_.extract(pool);
  if (!node) return;
  for (Allocation& allocation : node.mapped().leftovers) dispose(allocation);
}

bool StreamOrdered::hasGraphMemory(PoolId pool) const {
  return usedGraphs_ &&
         std::ranges::any_of(allocations_, [&](const auto& entry) { return entry.second.pool() == pool; });
}

void StreamOrdered::settle() {
  if (!postponed_.empty() && !lanes_.anyCapturing()) {
    for (Allocation& allocation : std::exchange(postponed_, {})) dispose(allocation);
  }
  if (inFlight_.empty()) return;
  lanes_.poll();
  for (; !inFlight_.empty() && inFlight_.front().use.over(); inFlight_.pop_front()) {
    complete(inFlight_.front().allocation);
  }
}

void StreamOrdered::trim() {
  settle();
  if (usedPool_) device_.trimPool();
  if (usedGraphs_) device_.trimGraphs();
  measure();
}

// The pool grows unseen, so its size is read when someone asks rather than at each allocation.
void StreamOrdered::measure() {
  const size_t graphs = usedGraphs_ ? device_.graphBytes() : 0;
  const size_t now = graphs + (usedPool_ ? device_.poolBytes() : 0);
  const size_t peak = std::max({reserved_, now, graphs + (usedPool_ ? device_.poolPeakBytes() : 0)});
  ledger_.update(false, [&](Counters& counters) {
    counters.reservedBytes.add(peak - reserved_);
    counters.reservedBytes.remove(peak - now);
  });
  reserved_ = now;
}

// The driver does not say how it has cut up its pool, so each allocation appears as a segment. A graph's
// nodes name its pool only to those who ask for it: NCCL registers the private segments of a whole snapshot.
void StreamOrdered::view(std::optional<PoolId> pool, std::vector<SegmentView>& segments) const {
  const auto show = [&](const Allocation& allocation, BlockState state) {
    if (pool && *pool != allocation.pool()) return;
    const BlockView block{allocation.extent.size, allocation.requested, state, allocation.context};
    segments.push_back({allocation.extent,
                        allocation.lane->stream,
                        pool.value_or(kDefaultPool),
                        allocation.small(),
                        false,
                        0,
                        {block}});
  };
  for (const auto& [address, allocation] : allocations_) show(allocation, BlockState::Live);
  for (const Allocation& allocation : postponed_) show(allocation, BlockState::Pending);
  for (const auto& [id, graphs] : graphs_) {
    for (const Allocation& allocation : graphs.leftovers) show(allocation, BlockState::Pending);
  }
}

}  // namespace shardwright::allocator
