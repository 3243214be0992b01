// A device that is bookkeeping only, for replays and tests. It refuses what the CUDA driver refuses.
// Its queued work finishes only when the caller says so or the host synchronizes. Not thread-safe.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string_view>
#include <vector>

#include "allocator/device.h"

namespace shardwright::allocator {

// A set of device work: for each stream, its first so many units.
class Work {
 public:
  void add(const Work& other);
  bool covers(const Work& other) const;
  void advance(size_t stream);

 private:
  std::vector<uint32_t> units_;
};

class SimulatedDevice final : public Device {
 public:
  struct Usage {
    size_t reserved = 0;
    size_t peakReserved = 0;
    size_t addressSpace = 0;
    size_t driverCalls = 0;  // those that create, map, unmap or release memory or addresses
    size_t hostSyncs = 0;    // those that found unfinished work
    size_t streamWaits = 0;
  };

  explicit SimulatedDevice(size_t capacity, size_t granule = 2 * kMiB,
                           Address firstAddress = Address{1} << 44U);

  // The program's side.
  void launch(Stream stream);
  const Work& queued(Stream stream) { return state(stream).work; }  // all that it has queued or waited for
  void follow(Stream stream, const Work& work) { state(stream).work.add(work); }
  const Work& finished() const { return finished_; }
  void finish(const Work& work) { finished_.add(work); }
  void finishAll();
  void beginCapture(Stream stream);
  void endCapture();  // throws if a stream that the capture drew in was not joined
  void launchGraphs();
  void setCapacity(size_t bytes) { capacity_ = bytes; }
  const Usage& usage() const { return usage_; }
  const std::set<int>& peers() const { return peers_; }
  // The physical extents behind `extent`; none unless all of it is mapped and open to every peer.
  std::vector<Extent> resolve(Extent extent) const;

  std::function<void(std::string_view call)> beforeCall;        // may throw, to make the call fail
  std::function<void(Extent, const Work& before)> beforeUnmap;  // also told of stream-ordered frees

  // The allocator's side.
  MemoryInfo memory() override;
  Address allocateSegment(size_t bytes) override;
  void freeSegment(Address segment) override;
  size_t granule() override { return granule_; }
  Address reserve(size_t bytes) override;
  void unreserve(Extent range) override;
  std::optional<PageHandle> createPage(size_t bytes) override;
  void releasePage(PageHandle page) override;
  void map(Extent at, PageHandle page) override;
  void grantAccess(Extent mapped) override;
  void unmap(Extent mapped) override;
  void addPeer(int peer) override;
  Stream createStream() override;
  Event createEvent() override;
  void record(Event event, Stream stream) override;
  bool reached(Event event) override;
  void wait(Stream stream, Event event) override;
  void synchronize() override;
  bool capturing(Stream stream) override;
  Address allocateAsync(size_t bytes, Stream stream) override;
  bool freeAsync(Address address, Stream stream) override;
  size_t poolBytes() override;
  size_t poolPeakBytes() override;
  void trimPool() override;
  size_t graphBytes() override;
  void trimGraphs() override;

 private:
  using Memory = std::shared_ptr<const Extent>;  // reserved while a handle or a mapping refers to it
  struct Mapping {
    Memory memory;
    std::optional<size_t> grantedPeers;
  };
  struct Timeline {
    size_t index = 0;
    Work work;
    bool captured = false;
  };
  // The pool reuses a freed block only whole, for the same size, once the free is finished or waited for.
  struct PoolBlock {
    size_t size;
    bool inGraph;
    bool launched;
    std::optional<Work> freedAfter;
  };

  void enter(std::string_view call, bool counted = false);
  Timeline& state(Stream stream);
  Memory createMemory(size_t bytes);
  Address takeAddresses(size_t bytes);
  Address mapNewMemory(size_t bytes);
  void requireWholeMappings(Extent extent) const;
  void trim(bool inGraph);

  size_t capacity_;
  size_t granule_;
  Usage usage_;  // before the members whose destruction updates it
  Address nextAddress_;
  Address nextPhysical_ = kGiB;
  std::map<Address, size_t> ranges_;
  std::map<PageHandle, Memory> handles_;
  std::map<Address, Mapping> mappings_;
  std::map<Address, PoolBlock> pool_;
  size_t poolBytes_ = 0;
  size_t poolPeakBytes_ = 0;
  size_t graphBytes_ = 0;
  std::set<int> peers_;
  std::map<Stream, Timeline> streams_;
  std::vector<Timeline> events_;
  std::optional<Stream> captureOrigin_;
  Work finished_;
  Stream nextStream_ = Stream{1} << 32U;
};

}  // namespace shardwright::allocator
