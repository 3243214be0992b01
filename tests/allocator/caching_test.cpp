#include <gtest/gtest.h>

#include "tests/allocator/rig.h"

namespace shardwright::allocator {
namespace {

constexpr const char* kWaiting = "caching,stream_waits=true";

TEST(Referee, CatchesAStreamThatWasNotRecorded) {
  Claims claims;
  SimulatedDevice device(kGiB);
  device.launch(1);
  claims.leave({4096, 4096}, device.queued(1));
  EXPECT_THROW(claims.requireIdle({8191, 1}, device.queued(0)), std::logic_error);
  EXPECT_NO_THROW(claims.requireIdle({8192, 1}, device.queued(0)));
  EXPECT_NO_THROW(claims.requireIdle({4096, 4096}, device.queued(1)));
  claims.hold({5000, 1});
  EXPECT_THROW(claims.requireIdle({4096, 4096}, device.queued(1)), std::logic_error);
}

TEST(Caching, ZeroBytesAndForeignAddressesTouchNothing) {
  Rig rig;
  EXPECT_EQ(rig.allocator.allocate(0, {}).address, 0);
  EXPECT_EQ(rig.allocator.free(4096).size, 0);
  rig.allocator.recordStream(4096, {1});
  EXPECT_EQ(rig.usage().driverCalls, 0);
}

TEST(Caching, AGrowingTensorGrowsInPlace) {
  Rig rig;
  for (size_t bytes = 100 * kMiB; bytes <= 1000 * kMiB; bytes += 100 * kMiB) rig.free(rig.allocate(bytes));
  EXPECT_LE(rig.usage().peakReserved, 1016 * kMiB);
}

TEST(Caching, ARepeatedStepMakesNoDriverCall) {
  Rig rig;
  const auto step = [&] {
    std::vector<Address> blocks;
    for (size_t i = 1; i <= 40; i++) blocks.push_back(rig.allocate(i * i * 70001, i % 2));
    for (const Address block : blocks) rig.free(block);
  };
  for (int i = 0; i < 3; i++) step();
  const size_t calls = rig.usage().driverCalls;
  step();
  EXPECT_EQ(rig.usage().driverCalls, calls);
}

TEST(Caching, WithStreamWaitsAnotherStreamWaitsInsteadOfGrowing) {
  Rig rig(kWaiting);
  const Address first = rig.allocate(kGiB, 1);
  rig.free(first);
  EXPECT_EQ(rig.allocate(kGiB, 2), first);
  EXPECT_EQ(rig.usage().streamWaits, 1);
  EXPECT_EQ(rig.usage().hostSyncs, 0);
}

TEST(Caching, NoStreamWaitsWhileAFreeBlockFits) {
  Rig rig(kWaiting);
  const Address spare = rig.allocate(kGiB);
  rig.leavePending(100 * kMiB, 1);
  rig.free(spare);
  rig.allocate(100 * kMiB);
  EXPECT_EQ(rig.usage().streamWaits, 0);
}

TEST(Caching, WithoutStreamWaitsItWaitsOnlyWhenMemoryRunsOut) {
  Rig rig("caching", kGiB);
  rig.leavePending(400 * kMiB, 1);
  rig.leavePending(400 * kMiB, 1);
  EXPECT_EQ(rig.usage().streamWaits, 0);
  rig.allocate(400 * kMiB);
  EXPECT_EQ(rig.usage().streamWaits, 1);
}

// FSDP2 frees a gradient that a second stream still reads, and orders only the owner's next allocation.
TEST(Caching, AThirdStreamFollowsEveryAllocatingStream) {
  Rig rig(kWaiting);
  const Address gradient = rig.allocate(kGiB, 0);
  rig.allocate(512, 1);
  rig.device.launch(1);
  rig.free(gradient);
  EXPECT_EQ(rig.allocate(kGiB, 2), gradient);
  EXPECT_TRUE(rig.device.queued(2).covers(rig.device.queued(1)));
}

TEST(Caching, AStreamThatMayBeDestroyedIsNotWaitedFor) {
  Rig rig(kWaiting);
  const Address address = rig.allocator.allocate(kGiB, {7, false}).address;
  rig.allocator.free(address);
  EXPECT_NE(rig.allocate(kGiB), address);
  EXPECT_EQ(rig.usage().streamWaits, 0);
}

// Leaves 2 GiB free, in pieces of 256 MiB between live blocks.
void fragment(Rig& rig) {
  std::vector<Address> blocks(16);
  for (Address& block : blocks) block = rig.allocate(256 * kMiB);
  for (size_t i = 0; i < blocks.size(); i += 2) rig.free(blocks[i]);
}

TEST(Caching, ScatteredPagesAreStitchedWithoutASynchronization) {
  Rig rig;
  fragment(rig);
  const size_t reserved = rig.usage().reserved;
  rig.free(rig.allocate(kGiB));
  const size_t calls = rig.usage().driverCalls;
  rig.allocate(kGiB);
  rig.allocator.verify();
  EXPECT_EQ(rig.usage().driverCalls, calls);
  EXPECT_EQ(rig.usage().peakReserved, reserved);
  EXPECT_EQ(rig.usage().hostSyncs, 0);
  EXPECT_EQ(rig.leaked(), 0);
}

TEST(Caching, UnderPressureFreePagesAreRemapped) {
  Rig rig("caching,stitch=false", 4 * kGiB + 16 * kMiB);
  fragment(rig);
  rig.allocate(2 * kGiB);
  EXPECT_EQ(rig.allocator.stats().tallies.retries, 1);
}

TEST(Caching, AFullDeviceWithFewGapsHasLargePages) {
  Rig rig("caching", 16 * kGiB);
  for (int i = 0; i < 160; i++) rig.allocate(100 * kMiB);
  EXPECT_LT(rig.usage().driverCalls, 2000);  // the smallest pages would take 16,000
}

// Each layer keeps a block and frees a larger one before it, so that gaps of every size remain.
TEST(Caching, GapsLeaveRoomForOneLastHugeBlock) {
  for (uint64_t seed = 0; seed < 4; seed++) {
    Rig rig("caching", 4 * kGiB);
    std::mt19937_64 random(seed);
    const auto draw = [&](size_t least) { return least + random() % least; };
    size_t live = 0;
    while (live < 3 * kGiB) {
      const Address temporary = rig.allocate(draw(12 * kMiB));
      for (const size_t bytes : {draw(6 * kMiB), draw(3 * kMiB), draw(kMiB / 8)}) {
        rig.allocate(bytes);
        live += bytes;
      }
      rig.free(temporary);
    }
    rig.allocator.verify();
    EXPECT_NO_THROW(rig.allocate(4 * kGiB * 99 / 100 - live)) << "seed " << seed;
    EXPECT_EQ(rig.leaked(), 0);
  }
}

TEST(Caching, TheLimitBoundsWhatIsReserved) {
  Rig rig;
  rig.allocator.setLimit(kGiB);
  RandomProgram program(rig, 4, 100);
  for (int i = 0; i < 5000; i++) program.step();
  EXPECT_GT(program.outOfMemory, 0);
  EXPECT_LE(rig.usage().peakReserved, kGiB);
}

TEST(Caching, ADeviceWithoutVirtualMemoryGetsSegments) {
  SimulatedDevice device(kGiB, 0);
  DeviceAllocator allocator(device, {});
  allocator.free(allocator.allocate(600 * kMiB, {}).address);
  EXPECT_EQ(allocator.allocate(900 * kMiB, {}).reserved, 900 * kMiB);
}

TEST(Caching, APeerGetsAccessToOldAndNewPages) {
  Rig rig;
  fragment(rig);
  const Address stitched = rig.allocate(kGiB);
  rig.allocator.addPeer(1);
  EXPECT_FALSE(rig.device.resolve({stitched, kGiB}).empty());
  rig.allocate(8 * kGiB);
}

TEST(Caching, ReclaimedBlocksAreUsedBeforeGrowing) {
  SimulatedDevice device(8 * kGiB);
  std::function<void()> reclaim = [] {};
  DeviceAllocator allocator(device, {}, [&] { reclaim(); });
  const Address shared = allocator.allocate(kGiB, {}).address;
  reclaim = [&] { allocator.free(shared); };
  EXPECT_EQ(allocator.allocate(kGiB, {}).address, shared);
}

TEST(Caching, SnapshotsShowEachReservedByteOnce) {
  Rig rig("caching", 3 * kGiB);
  RandomProgram program(rig, 5, 100);
  for (int i = 0; i < 5000; i++) {
    program.step();
    if (i % 50 != 0) continue;
    size_t shown = 0;
    size_t live = 0;
    Address end = 0;
    for (const SegmentView& segment : rig.allocator.snapshot()) {
      ASSERT_GE(segment.extent.begin, std::exchange(end, segment.extent.end()));
      for (const BlockView& block : segment.blocks) {
        shown += block.size;
        live += block.state == BlockState::Live ? block.size : 0;
      }
    }
    ASSERT_EQ(shown, rig.usage().reserved);
    ASSERT_EQ(live, rig.allocator.stats().live());
  }
}

class BothModes : public testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(, BothModes, testing::Values("caching", "async"));

TEST_P(BothModes, StatisticsFollowABlock) {
  Rig rig(GetParam());
  rig.allocate(1);
  rig.leavePending(5 * kMiB, 1);
  Stats stats = rig.allocator.stats();
  EXPECT_EQ(stats.live(), 512);
  EXPECT_EQ(stats.pending(), 5 * kMiB);
  EXPECT_EQ(stats.small.requestedBytes.current, 1);
  EXPECT_EQ(stats.large.liveBytes.peak, 5 * kMiB);
  EXPECT_EQ(stats.reserved(), rig.usage().reserved);

  rig.device.finishAll();
  rig.allocator.resetPeaks();
  rig.allocator.resetTotals();
  stats = rig.allocator.stats();
  EXPECT_EQ(stats.pending(), 0);
  EXPECT_EQ(stats.all.liveBytes.peak, 512);
  EXPECT_EQ(stats.all.liveBytes.totalAdded(), 0);
}

TEST_P(BothModes, OutOfMemorySaysWhatIsHeldAndLeavesTheAllocatorWorking) {
  Rig rig(GetParam(), kGiB);
  rig.allocate(600 * kMiB);
  const std::string message = errorOf<OutOfMemory>([&] { rig.allocate(500 * kMiB); });
  for (const char* part : {"allocate 500 MiB", "600 MiB live", " 0 B cached", " 0 B pending", "Try a"}) {
    EXPECT_MENTIONS(message, part);
  }
  EXPECT_THROW(rig.allocate(std::numeric_limits<size_t>::max()), OutOfMemory);
  EXPECT_EQ(rig.allocator.stats().tallies.outOfMemory, 2);
  rig.allocate(400 * kMiB);
  EXPECT_EQ(rig.leaked(), 0);
}

TEST_P(BothModes, TheLimitBoundsWhatIsLive) {
  Rig rig(GetParam());
  rig.allocator.setLimit(kGiB);
  rig.free(rig.allocate(700 * kMiB));
  rig.allocate(1000 * kMiB);
  EXPECT_MENTIONS(errorOf<OutOfMemory>([&] { rig.allocate(100 * kMiB); }), "set_per_process_memory_fraction");
}

TEST_P(BothModes, AStreamWaitsForASendOnlyWhenMemoryRunsOut) {
  Rig rig(GetParam(), kGiB);
  rig.leavePending(300 * kMiB, 1);
  rig.free(rig.allocate(300 * kMiB, 1));
  const Work send = rig.device.queued(1);
  rig.allocate(400 * kMiB);
  EXPECT_FALSE(rig.device.queued(0).covers(rig.device.queued(1)));
  EXPECT_EQ(rig.usage().hostSyncs, 0);
  rig.allocate(600 * kMiB);
  EXPECT_TRUE(rig.device.queued(0).covers(send) || rig.device.finished().covers(send));
}

// ProcessGroupNCCL records its stream first and queues the send afterwards.
TEST_P(BothModes, ABufferIsKeptForASendQueuedAfterItsStreamWasRecorded) {
  Rig rig(GetParam(), kGiB);
  const Address buffer = rig.allocate(kGiB);
  rig.useOn(buffer, 1);
  rig.device.finishAll();
  rig.device.launch(1);
  const Work send = rig.device.queued(1);
  rig.free(buffer);
  rig.allocate(kGiB);
  EXPECT_TRUE(rig.device.queued(0).covers(send));
}

// A dense collective records nothing: the group holds the buffer until the owner has waited.
TEST_P(BothModes, ACollectivesBufferFollowsItsOwnersWait) {
  Rig rig(GetParam(), kGiB);
  const Address buffer = rig.allocate(kGiB);
  rig.device.launch(1);
  const Work collective = rig.device.queued(1);
  rig.waitFor(0, 1);
  rig.free(buffer);
  rig.allocate(kGiB, 2);
  EXPECT_TRUE(rig.device.queued(2).covers(collective) || rig.device.finished().covers(collective));
}

TEST(Options, AreReadWhateverTheirCaseAndSpacing) {
  const Options options =
      parseOptions(" ASYNC , Throttle = 0.5,auto_free_on_launch:False,release_threshold=2 GiB,\r\n");
  EXPECT_EQ(
      options,
      (Options{
          .mode = Mode::Async, .autoFreeOnLaunch = false, .throttle = 0.5, .releaseThreshold = 2 * kGiB}));
  EXPECT_EQ(parseOptions("caching"), Options{});
}

TEST(Options, MistakesNameTheRemedy) {
  for (const auto& mistake : std::vector<std::pair<const char*, const char*>>{
           {"fast", "the modes are caching and async"},
           {"caching,stich=1", "stream_waits, stitch, virtual_memory"},
           {"caching,throttle=1", "belongs to the other mode"},
           {"caching,stitch", "write stitch=VALUE"},
           {"caching,stitch=1,stitch=0", "given twice"},
           {"caching,stitch=\x1b", "'\\x1b' is neither true nor false"},
           {"async,throttle=nan", "from 0 to 1"},
           {"async,release_threshold=-1", "512MiB"},
           {"async,release_threshold=1e30", "512MiB"}}) {
    EXPECT_MENTIONS(errorOf<std::invalid_argument>([&] { parseOptions(mistake.first); }), mistake.second);
  }
}

}  // namespace
}  // namespace shardwright::allocator
