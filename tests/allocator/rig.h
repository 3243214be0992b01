// An allocator on a simulated device, driven as a program would drive it, with a referee that throws
// std::logic_error when memory is handed out or taken away while a block or queued work may still use it.
#pragma once

#include <map>
#include <random>

#include "allocator/device_allocator.h"
#include "allocator/simulated_device.h"

namespace shardwright::allocator {

// For each byte: whether a live block has it, and otherwise the work that may still touch it.
class Claims {
 public:
  void hold(Extent extent) { assign(extent, {true, {}}); }
  void leave(Extent extent, const Work& work) { assign(extent, {false, work}); }
  void requireIdle(Extent extent, const Work& done) const {
    for (auto at = std::prev(claims_.upper_bound(extent.begin));
         at != claims_.end() && at->first < extent.end(); ++at) {
      require(!at->second.held, "memory of a live block is left alone");
      require(done.covers(at->second.work), "memory is left alone until its uses are over");
    }
  }

 private:
  struct Claim {
    bool held;
    Work work;
  };
  void assign(Extent extent, Claim claim) {
    const auto end =
        claims_.try_emplace(extent.end(), std::prev(claims_.upper_bound(extent.end()))->second).first;
    claims_.erase(claims_.upper_bound(extent.begin), end);
    claims_[extent.begin] = std::move(claim);
  }
  std::map<Address, Claim> claims_{{0, {}}};
};

class Rig {
 public:
  explicit Rig(std::string_view options = "caching", size_t capacity = 80 * kGiB)
      : device(capacity), allocator(device, parseOptions(options)) {
    device.beforeUnmap = [this](Extent extent, const Work& before) {
      addresses_.requireIdle(extent, before);
    };
  }

  Address allocate(size_t bytes, Stream stream = 0) {
    const Extent extent{allocator.allocate(bytes, {stream}).address, bytes};
    require(extent.begin % kAlignment == 0, "blocks are aligned");
    Work done = device.queued(stream);
    done.add(device.finished());
    // Physical addresses decide, so that mapping a page twice hides nothing.
    std::vector<Extent> pieces = device.resolve(extent);
    require(!pieces.empty(), "blocks are mapped and accessible");
    for (const Extent& piece : pieces) {
      physical_.requireIdle(piece, done);
      physical_.hold(piece);
    }
    addresses_.hold(extent);
    blocks_[extent.begin] = {bytes, std::move(pieces), {stream}};
    device.launch(stream);
    return extent.begin;
  }

  // As ProcessGroupNCCL does it: the kernel is queued after the call.
  void useOn(Address address, Stream stream) {
    allocator.recordStream(address, {stream});
    blocks_.at(address).streams.push_back(stream);
    device.launch(stream);
  }

  void free(Address address) {
    const Held held = std::move(blocks_.extract(address).mapped());
    Work work;
    for (const Stream stream : held.streams) work.add(device.queued(stream));
    for (const Extent& piece : held.pieces) physical_.leave(piece, work);
    addresses_.leave({address, held.bytes}, work);
    require(allocator.free(address).size >= held.bytes, "a live block can be freed");
  }

  // A block that has been freed while `user` still works on it.
  Address leavePending(size_t bytes, Stream user, Stream owner = 0) {
    const Address address = allocate(bytes, owner);
    useOn(address, user);
    free(address);
    return address;
  }

  void route(PoolId pool, Stream origin = 0) {
    allocator.beginRouting(pool, [](Stream) { return true; }, {origin});
  }

  // The calls of torch.cuda.graph, in its order. Returns the capture's number.
  template <typename Body>
  uint64_t capture(PoolId pool, Stream origin, const Body& body) {
    device.finishAll();
    const uint64_t id =
        allocator.beginRouting(pool, [this](Stream stream) { return device.capturing(stream); }, {origin});
    device.beginCapture(origin);
    body();
    device.endCapture();
    allocator.endRouting(pool);
    return id;
  }

  // As the program's own stream.wait_stream(earlier), which can draw a stream into a capture.
  void waitFor(Stream waiter, Stream earlier) {
    const Event event = device.createEvent();
    device.record(event, earlier);
    device.wait(waiter, event);
  }

  // Frees every block and empties the cache. Returns the bytes and addresses that the device has not got
  // back.
  size_t leaked() {
    while (!blocks_.empty()) free(blocks_.begin()->first);
    allocator.emptyCache();
    allocator.verify();
    return usage().reserved + usage().addressSpace + allocator.stats().pending();
  }

  const SimulatedDevice::Usage& usage() const { return device.usage(); }

  SimulatedDevice device;
  DeviceAllocator allocator;

 private:
  struct Held {
    size_t bytes;
    std::vector<Extent> pieces;
    std::vector<Stream> streams;
  };
  std::map<Address, Held> blocks_;
  Claims physical_;
  Claims addresses_;
};

// A seeded program of every kind of operation, on four streams. Running out of memory is part of it.
class RandomProgram {
 public:
  RandomProgram(Rig& rig, uint64_t seed, size_t mostBlocks)
      : rig_(rig), random_(seed), mostBlocks_(mostBlocks) {}

  void step() {
    const size_t roll = below(1000);
    if (roll < 400 && blocks_.size() < mostBlocks_) return allocate();
    if (roll < 770 && !blocks_.empty()) {
      std::swap(blocks_[below(blocks_.size())], blocks_.back());
      rig_.free(blocks_.back());
      return blocks_.pop_back();
    }
    if (roll < 870 && !blocks_.empty()) return rig_.useOn(blocks_[below(blocks_.size())], below(kStreams));
    if (roll < 920) return rig_.device.launch(below(kStreams));
    if (roll < 950) return rig_.device.follow(below(kStreams), Work(rig_.device.queued(below(kStreams))));
    if (roll < 985) return rig_.device.finish(rig_.device.queued(below(kStreams)));
    if (roll < 992) return static_cast<void>(rig_.allocator.stats());
    if (roll < 999) return togglePool();
    rig_.allocator.emptyCache();
  }

  void endPool() {
    if (!pool_) return;
    rig_.allocator.endRouting(*pool_);
    rig_.allocator.releasePool(*pool_);
    pool_.reset();
  }

  size_t outOfMemory = 0;

 private:
  static constexpr size_t kStreams = 4;

  size_t below(size_t bound) { return random_() % bound; }

  // Half the sizes recur, as in a model; the others are spread evenly over their logarithm, up to 256 MiB.
  void allocate() {
    const size_t scale = size_t{1} << (8 + below(20));
    const size_t bytes = below(2) == 0 ? scale : scale + below(scale);
    try {
      blocks_.push_back(rig_.allocate(bytes, below(kStreams)));
    } catch (const OutOfMemory&) {
      outOfMemory++;
    }
  }

  void togglePool() {
    if (pool_) return endPool();
    const PoolId pool{0, 1 + below(3)};
    rig_.allocator.beginRouting(pool, [](Stream stream) { return stream == 1; }, {1});
    pool_ = pool;
  }

  Rig& rig_;
  std::mt19937_64 random_;
  size_t mostBlocks_;
  std::vector<Address> blocks_;
  std::optional<PoolId> pool_;
};

// The text of the exception that `action` throws, or "" if it throws none.
template <typename Error, typename Action>
std::string errorOf(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

}  // namespace shardwright::allocator

#define EXPECT_MENTIONS(text, part) EXPECT_PRED_FORMAT2(testing::IsSubstring, part, text)
