// Built with ThreadSanitizer where the compiler has it.
#include <gtest/gtest.h>

#include <random>
#include <thread>

#include "allocator/device_allocator.h"
#include "allocator/simulated_device.h"

namespace shardwright::allocator {
namespace {

// Blocks pass between threads through relaxed slots, which order nothing and so hide no race.
using Slots = std::array<std::atomic<Address>, 64>;

void work(SimulatedDevice& device, DeviceAllocator& allocator, Slots& slots, Stream stream) {
  std::mt19937_64 random(stream);
  const PoolId pool{0, stream + 1};
  for (int i = 0; i < 1000; i++) {
    const bool pooled = i % 50 == 0;
    if (pooled) allocator.beginRouting(pool, [stream](Stream other) { return other == stream; }, {stream});
    const Address mine = allocator.allocate(size_t{300} << random() % 17, {stream}).address;
    if (pooled) {
      allocator.endRouting(pool);
      allocator.releasePool(pool);
    }
    allocator.locked([&] { device.launch(stream); });
    const Address theirs = slots[random() % slots.size()].exchange(mine, std::memory_order_relaxed);
    if (theirs != 0) {
      if (i % 3 == 0) allocator.recordStream(theirs, {stream});
      EXPECT_NE(allocator.free(theirs).size, 0);
    }
    if (i % 20 == 0) allocator.locked([&] { device.finish(device.queued(stream)); });
    if (i % 100 == 1) allocator.stats();
    if (i % 100 == 2) allocator.snapshot();
    if (i % 100 == 3) allocator.resetPeaks();
    if (i % 100 == 4) allocator.verify();
    if (i % 250 == 5) allocator.emptyCache();
  }
}

TEST(Threads, EightAllocateAndFreeEachOthersBlocks) {
  for (const char* options : {"caching,stream_waits=true", "async"}) {
    SimulatedDevice device(80 * kGiB);
    DeviceAllocator allocator(device, parseOptions(options), [] { std::this_thread::yield(); });
    Slots slots{};
    std::array<std::thread, 8> threads;
    for (Stream stream = 0; stream < threads.size(); stream++) {
      threads[stream] = std::thread([&, stream] { work(device, allocator, slots, stream); });
    }
    for (std::thread& thread : threads) thread.join();
    for (const Address address : slots) allocator.free(address);
    allocator.emptyCache();
    allocator.verify();
    EXPECT_EQ(allocator.stats().all.liveBlocks.totalRemoved(), 8000);
    EXPECT_EQ(device.usage().reserved, 0);
  }
}

}  // namespace
}  // namespace shardwright::allocator
