// Seeded random programs, under the referee of rig.h.
#include <gtest/gtest.h>

#include "tests/allocator/rig.h"

namespace shardwright::allocator {
namespace {

constexpr std::array kSettings{"caching", "caching,stitch=false", "caching,stream_waits=true",
                               "caching,virtual_memory=false", "async"};

// The referee judges every operation. The invariants take far longer, so they are verified at intervals.
size_t runRandom(const char* options, size_t capacity, uint64_t seed, int operations, int interval) {
  SCOPED_TRACE(testing::Message() << options << ", capacity " << capacity << ", seed " << seed);
  Rig rig(options, capacity);
  RandomProgram program(rig, seed, 120);
  for (int i = 0; i < operations; i++) {
    program.step();
    if (i % interval == 0) rig.allocator.verify();
  }
  program.endPool();
  EXPECT_EQ(rig.leaked(), 0);
  return program.outOfMemory;
}

TEST(Random, AMillionOperationsOnFourStreams) {
  for (uint64_t seed = 0; seed < 10; seed++)
    EXPECT_EQ(
        runRandom(seed % 2 == 0 ? "caching" : "caching,stream_waits=true", 80 * kGiB, seed, 100'000, 100), 0);
}

TEST(Random, EverySettingWithAmpleAndWithScarceMemory) {
  for (const char* options : kSettings) {
    EXPECT_EQ(runRandom(options, 80 * kGiB, 10, 5'000, 1), 0);
    EXPECT_GT(runRandom(options, kGiB, 11, 20'000, 5), 0);
  }
}

// Reaches every call of the seam: a fragmented heap, a stitch, waits, a pool, a capture, a peer, a shortage.
void exercise(Rig& rig, const std::function<void(const std::function<void()>&)>& attempt) {
  std::vector<Address> blocks;
  for (int i = 0; i < 6; i++) attempt([&] { blocks.push_back(rig.allocate(64 * kMiB)); });
  for (size_t i = 0; i < blocks.size(); i += 2) {
    rig.useOn(blocks[i], 1);
    rig.free(blocks[i]);
  }
  attempt([&] { rig.leavePending(160 * kMiB, 2, 1); });
  attempt([&] { rig.allocate(1000, 2); });
  attempt([&] { rig.allocator.addPeer(1); });
  attempt([&] { rig.allocator.stats(); });
  rig.device.setCapacity(rig.usage().reserved + 64 * kMiB);
  attempt([&] { rig.free(rig.allocate(224 * kMiB)); });
  rig.device.setCapacity(80 * kGiB);

  const PoolId pool{1, 0};
  rig.device.finishAll();
  rig.route(pool, 3);
  rig.device.beginCapture(3);
  attempt([&] { rig.free(rig.allocate(4 * kMiB, 3)); });
  rig.device.endCapture();
  rig.allocator.endRouting(pool);
  rig.allocator.releasePool(pool);
  attempt([&] { rig.allocator.emptyCache(); });
}

TEST(Failures, EachDriverCallFailsInTurn) {
  std::set<std::string> failed;
  for (const char* options : kSettings) {
    for (int victim = 0, calls = 0; victim <= calls; victim++) {
      SCOPED_TRACE(testing::Message() << options << ", call " << victim);
      Rig rig(options);
      calls = 0;
      rig.device.beforeCall = [&](std::string_view call) {
        if (calls++ != victim) return;
        failed.emplace(call);
        throw DeviceError(std::string(call));
      };
      exercise(rig, [&](const std::function<void()>& action) {
        if (!errorOf<DeviceError>(action).empty()) {
          rig.allocator.verify();
          action();  // the same call works when tried again
        }
      });
      rig.device.beforeCall = nullptr;
      rig.allocate(kGiB);
      ASSERT_EQ(rig.leaked(), 0);
    }
  }
  EXPECT_EQ(failed.size(), 25) << "the calls of Device, but for granule()";
}

TEST(Failures, AnUnreliableDriverLosesNothing) {
  for (const char* options : kSettings) {
    SCOPED_TRACE(options);
    Rig rig(options, 2 * kGiB);
    RandomProgram program(rig, 12, 100);
    std::mt19937_64 random(13);  // NOLINT(bugprone-random-generator-seed)
    rig.device.beforeCall = [&](std::string_view call) {
      if (random() % 200 == 0) throw DeviceError(std::string(call));
    };
    int failures = 0;
    for (int i = 0; i < 10'000; i++) {
      if (errorOf<DeviceError>([&] { program.step(); }).empty()) continue;
      failures++;
      rig.allocator.verify();
    }
    rig.device.beforeCall = nullptr;
    program.endPool();
    EXPECT_GT(failures, 20);
    EXPECT_EQ(rig.leaked(), 0);
  }
}

}  // namespace
}  // namespace shardwright::allocator
