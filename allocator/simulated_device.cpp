#include "allocator/simulated_device.h"

#include <algorithm>
#include <string>
#include <utility>

namespace shardwright::allocator {
namespace {

constexpr size_t kAddressSpace = size_t{1} << 47U;

// Not a DeviceError: the allocator recovers from those, and a broken rule must reach the test.
void rule(bool kept, const char* what) {
  if (!kept) throw std::logic_error(std::string("simulated device: ") + what);
}

}  // namespace

void Work::add(const Work& other) {
  units_.resize(std::max(units_.size(), other.units_.size()));
  for (size_t i = 0; i < other.units_.size(); i++) units_[i] = std::max(units_[i], other.units_[i]);
}

bool Work::covers(const Work& other) const {
  for (size_t i = 0; i < other.units_.size(); i++) {
    if (other.units_[i] > (i < units_.size() ? units_[i] : 0)) return false;
  }
  return true;
}

void Work::advance(size_t stream) {
  units_.resize(std::max(units_.size(), stream + 1));
  units_[stream]++;
}

SimulatedDevice::SimulatedDevice(size_t capacity, size_t granule, Address firstAddress)
    : capacity_(capacity), granule_(granule), nextAddress_(firstAddress) {}

void SimulatedDevice::enter(std::string_view call, bool counted) {
  if (beforeCall) beforeCall(call);
  usage_.driverCalls += counted;
}

SimulatedDevice::Timeline& SimulatedDevice::state(Stream stream) {
  const auto [entry, created] = streams_.try_emplace(stream);
  if (created) entry->second.index = streams_.size() - 1;
  return entry->second;
}

void SimulatedDevice::launch(Stream stream) {
  Timeline& timeline = state(stream);
  timeline.work.advance(timeline.index);
}

void SimulatedDevice::finishAll() {
  for (const auto& [stream, timeline] : streams_) finished_.add(timeline.work);
}

void SimulatedDevice::beginCapture(Stream stream) {
  rule(!captureOrigin_, "a capture is already underway");
  captureOrigin_ = stream;
  state(stream).captured = true;
}

void SimulatedDevice::endCapture() {
  const Work joined = queued(*std::exchange(captureOrigin_, std::nullopt));
  bool allJoined = true;
  for (auto& [stream, timeline] : streams_) {
    if (std::exchange(timeline.captured, false)) allJoined = allJoined && joined.covers(timeline.work);
  }
  rule(allJoined, "a capture ended with a stream unjoined");
}

void SimulatedDevice::launchGraphs() {
  for (auto& [address, block] : pool_) block.launched = true;
}

std::vector<Extent> SimulatedDevice::resolve(Extent extent) const {
  std::vector<Extent> pieces;
  for (Address at = extent.begin; at < extent.end(); at += pieces.back().size) {
    const auto above = mappings_.upper_bound(at);
    if (above == mappings_.begin()) return {};
    const auto& [begin, mapping] = *std::prev(above);
    const Address end = std::min(extent.end(), begin + mapping.memory->size);
    if (end <= at || mapping.grantedPeers.value_or(0) < peers_.size() || !mapping.grantedPeers) return {};
    pieces.push_back({mapping.memory->begin + (at - begin), end - at});
  }
  return pieces;
}

MemoryInfo SimulatedDevice::memory() {
  enter("memory");
  return {capacity_ - std::min(capacity_, usage_.reserved), capacity_};
}

SimulatedDevice::Memory SimulatedDevice::createMemory(size_t bytes) {
  if (bytes > capacity_ - std::min(capacity_, usage_.reserved)) return nullptr;
  usage_.reserved += bytes;
  usage_.peakReserved = std::max(usage_.peakReserved, usage_.reserved);
  const auto destroy = [this](const Extent* memory) {
    usage_.reserved -= memory->size;
    delete memory;
  };
  return {new Extent{std::exchange(nextPhysical_, nextPhysical_ + bytes), bytes}, destroy};
}

Address SimulatedDevice::takeAddresses(size_t bytes) {
  return std::exchange(nextAddress_, nextAddress_ + roundUp(bytes, std::max(granule_, 2 * kMiB)));
}

Address SimulatedDevice::mapNewMemory(size_t bytes) {
  Memory memory = createMemory(bytes);
  if (!memory) return 0;
  const Address address = takeAddresses(bytes);
  mappings_[address] = {std::move(memory), ~size_t{0}};
  return address;
}

Address SimulatedDevice::allocateSegment(size_t bytes) {
  enter("allocateSegment", true);
  return mapNewMemory(bytes);
}

void SimulatedDevice::freeSegment(Address segment) {
  enter("freeSegment", true);
  rule(mappings_.contains(segment) && !captureOrigin_, "freeSegment of an unknown address, or in a capture");
  if (beforeUnmap) beforeUnmap({segment, mappings_[segment].memory->size}, finished_);
  mappings_.erase(segment);
}

Address SimulatedDevice::reserve(size_t bytes) {
  enter("reserve", true);
  rule(granule_ != 0 && bytes != 0 && bytes % granule_ == 0, "reserve of part of a granule");
  if (bytes > kAddressSpace - usage_.addressSpace) return 0;
  usage_.addressSpace += bytes;
  return ranges_.emplace(takeAddresses(bytes), bytes).first->first;
}

void SimulatedDevice::unreserve(Extent range) {
  enter("unreserve", true);
  const auto found = ranges_.find(range.begin);
  rule(found != ranges_.end() && found->second == range.size, "unreserve of an unknown range");
  rule(mappings_.lower_bound(range.begin) == mappings_.lower_bound(range.end()),
       "unreserve of mapped addresses");
  usage_.addressSpace -= range.size;
  ranges_.erase(found);
}

std::optional<PageHandle> SimulatedDevice::createPage(size_t bytes) {
  enter("createPage", true);
  rule(granule_ != 0 && bytes != 0 && bytes % granule_ == 0, "createPage of part of a granule");
  Memory memory = createMemory(bytes);
  if (!memory) return std::nullopt;
  const PageHandle handle = memory->begin;
  handles_[handle] = std::move(memory);
  return handle;
}

void SimulatedDevice::releasePage(PageHandle page) {
  enter("releasePage", true);
  rule(handles_.erase(page) == 1, "releasePage of an unknown handle");
}

void SimulatedDevice::map(Extent at, PageHandle page) {
  enter("map", true);
  const auto handle = handles_.find(page);
  rule(handle != handles_.end() && handle->second->size == at.size && at.begin % granule_ == 0,
       "map of anything but a whole page");
  const auto range = ranges_.upper_bound(at.begin);
  rule(range != ranges_.begin() && at.end() <= std::prev(range)->first + std::prev(range)->second,
       "map outside a reserved range");
  const auto above = mappings_.lower_bound(at.end());
  rule(above == mappings_.begin() ||
           std::prev(above)->first + std::prev(above)->second.memory->size <= at.begin,
       "map over a mapping");
  mappings_[at.begin] = {handle->second, std::nullopt};
}

void SimulatedDevice::requireWholeMappings(Extent extent) const {
  Address at = extent.begin;
  for (auto mapping = mappings_.find(at); at < extent.end(); at += mapping++->second.memory->size) {
    rule(mapping != mappings_.end() && mapping->first == at, "addresses that are not mapped");
  }
  rule(extent.size != 0 && at == extent.end(), "part of a mapping");
}

void SimulatedDevice::grantAccess(Extent mapped) {
  enter("grantAccess", true);
  requireWholeMappings(mapped);
  std::for_each(mappings_.find(mapped.begin), mappings_.lower_bound(mapped.end()),
                [&](auto& entry) { entry.second.grantedPeers = peers_.size(); });
}

void SimulatedDevice::unmap(Extent mapped) {
  enter("unmap", true);
  requireWholeMappings(mapped);
  if (beforeUnmap) beforeUnmap(mapped, finished_);
  mappings_.erase(mappings_.find(mapped.begin), mappings_.lower_bound(mapped.end()));
}

void SimulatedDevice::addPeer(int peer) {
  enter("addPeer");
  peers_.insert(peer);
}

Stream SimulatedDevice::createStream() {
  enter("createStream");
  return nextStream_ += 16;
}

Event SimulatedDevice::createEvent() {
  enter("createEvent");
  events_.emplace_back();
  return events_.size();
}

void SimulatedDevice::record(Event event, Stream stream) {
  enter("record");
  events_.at(event - 1) = state(stream);
}

bool SimulatedDevice::reached(Event event) {
  enter("reached");
  rule(!events_.at(event - 1).captured, "query of a captured event");
  return finished_.covers(events_[event - 1].work);
}

void SimulatedDevice::wait(Stream stream, Event event) {
  enter("wait");
  const Timeline& recorded = events_.at(event - 1);
  Timeline& waiter = state(stream);
  rule(recorded.captured ? captureOrigin_.has_value() : !waiter.captured,
       "a wait across a capture's boundary");
  usage_.streamWaits++;
  waiter.captured = recorded.captured;
  waiter.work.add(recorded.work);
}

void SimulatedDevice::synchronize() {
  enter("synchronize");
  rule(!captureOrigin_, "synchronize during a capture");
  const Work before = finished_;
  finishAll();
  usage_.hostSyncs += !before.covers(finished_);
}

bool SimulatedDevice::capturing(Stream stream) {
  enter("capturing");
  return captureOrigin_ && state(stream).captured;
}

Address SimulatedDevice::allocateAsync(size_t bytes, Stream stream) {
  enter("allocateAsync", true);
  const bool inGraph = state(stream).captured;
  Work before = queued(stream);
  before.add(finished_);
  for (auto& [address, block] : pool_) {
    if (block.size == bytes && block.inGraph == inGraph && block.freedAfter &&
        before.covers(*block.freedAfter)) {
      block = {bytes, inGraph, false, std::nullopt};
      return address;
    }
  }
  const Address address = mapNewMemory(bytes);
  if (address == 0) return 0;
  pool_[address] = {bytes, inGraph, false, std::nullopt};
  (inGraph ? graphBytes_ : poolBytes_) += bytes;
  poolPeakBytes_ = std::max(poolPeakBytes_, poolBytes_);
  return address;
}

bool SimulatedDevice::freeAsync(Address address, Stream stream) {
  enter("freeAsync", true);
  const auto found = pool_.find(address);
  rule(found != pool_.end() && !found->second.freedAfter, "freeAsync of an address that is not allocated");
  PoolBlock& block = found->second;
  const bool captured = state(stream).captured;
  rule(block.inGraph || !captured, "a captured free of memory from outside the graph");
  if (beforeUnmap) {
    Work before = queued(stream);
    before.add(finished_);
    beforeUnmap({address, block.size}, before);
  }
  launch(stream);
  block.freedAfter = queued(stream);
  return captured || !block.inGraph || block.launched;
}

size_t SimulatedDevice::poolBytes() {
  enter("poolBytes");
  return poolBytes_;
}

size_t SimulatedDevice::poolPeakBytes() {
  enter("poolPeakBytes");
  return std::exchange(poolPeakBytes_, poolBytes_);
}

size_t SimulatedDevice::graphBytes() {
  enter("graphBytes");
  return graphBytes_;
}

void SimulatedDevice::trim(bool inGraph) {
  std::erase_if(pool_, [&](const auto& entry) {
    const auto& [address, block] = entry;
    if (block.inGraph != inGraph || !block.freedAfter || !finished_.covers(*block.freedAfter)) return false;
    (inGraph ? graphBytes_ : poolBytes_) -= block.size;
    mappings_.erase(address);
    return true;
  });
}

void SimulatedDevice::trimPool() {
  enter("trimPool", true);
  trim(false);
}

void SimulatedDevice::trimGraphs() {
  enter("trimGraphs", true);
  trim(true);
}

}  // namespace shardwright::allocator
