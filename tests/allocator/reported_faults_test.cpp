// Faults that users have reported of PyTorch's allocators. Those of the CUDA side are in binding_test.cpp.
#include <gtest/gtest.h>

#include "tests/allocator/rig.h"

namespace shardwright::allocator {
namespace {

constexpr PoolId kUsersPool{0, 1};

class Reported : public testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(, Reported, testing::Values("caching", "caching,virtual_memory=false", "async"));

TEST_P(Reported, APendingBlockThatFitsPreventsOutOfMemory) {
  Rig rig(GetParam(), kGiB);
  rig.free(rig.allocate(800 * kMiB));
  const Address recorded = rig.allocate(600 * kMiB);
  rig.allocate(100 * kMiB);
  rig.useOn(recorded, 1);
  rig.free(recorded);
  EXPECT_NO_THROW(rig.allocate(600 * kMiB));
}

TEST(ReportedOfCaching, NearOutOfMemoryItWaitsOnlyForEnoughBlocks) {
  Rig rig("caching", kGiB);
  std::vector<Address> blocks(8);
  for (Address& block : blocks) block = rig.allocate(128 * kMiB);
  for (Stream stream = 1; stream <= blocks.size(); stream++) {
    rig.useOn(blocks[stream - 1], stream);
    rig.free(blocks[stream - 1]);
  }
  rig.allocate(256 * kMiB);
  EXPECT_EQ(rig.usage().streamWaits, 2);
  EXPECT_EQ(rig.usage().hostSyncs, 0);
}

TEST(ReportedOfAsync, NearOutOfMemoryItWaitsOnlyForEnoughFrees) {
  Rig rig("async", kGiB);
  for (Stream stream = 1; stream <= 8; stream++) rig.leavePending(128 * kMiB, stream);
  rig.allocate(128 * kMiB);
  EXPECT_TRUE(rig.device.queued(0).covers(rig.device.queued(1)));
  EXPECT_FALSE(rig.device.queued(0).covers(rig.device.queued(2)));
  EXPECT_EQ(rig.usage().hostSyncs, 0);
}

TEST_P(Reported, MemoryIsBoundedHoweverFarTheHostRunsAhead) {
  Rig rig(GetParam());
  for (int layer = 0; layer < 100; layer++) rig.leavePending(kGiB, 1);
  const size_t peak = rig.usage().peakReserved;
  for (int layer = 0; layer < 1000; layer++) rig.leavePending(kGiB, 1);
  EXPECT_EQ(rig.usage().peakReserved, peak);
  EXPECT_EQ(rig.usage().hostSyncs, 0);
}

TEST(ReportedOfCaching, WithStreamWaitsARunAheadCostsNoMemory) {
  Rig rig("caching,stream_waits=true");
  for (int layer = 0; layer < 100; layer++) rig.leavePending(kGiB, 1);
  EXPECT_EQ(rig.usage().peakReserved, kGiB);
}

TEST_P(Reported, ACollectiveAwaitedOnARecordedSideStreamKeepsItsBuffer) {
  Rig rig(GetParam(), kGiB);
  const Address buffer = rig.allocate(kGiB);
  rig.device.launch(1);
  const Work collective = rig.device.queued(1);
  rig.waitFor(2, 1);
  rig.useOn(buffer, 2);
  rig.free(buffer);
  rig.allocate(kGiB);
  EXPECT_TRUE(rig.device.queued(0).covers(collective));
}

TEST_P(Reported, EmptyingTheCacheWaitsEvenForStreamsNeverRecorded) {
  Rig rig(GetParam());
  rig.free(rig.allocate(kGiB));
  rig.device.launch(5);
  EXPECT_EQ(rig.leaked(), 0);
  EXPECT_TRUE(rig.device.finished().covers(rig.device.queued(5)));
}

TEST_P(Reported, APoolGetsTheMemoryOfAnyIdleCache) {
  for (const bool firstInPool : {false, true}) {
    Rig rig(GetParam(), 80 * kGiB);
    if (firstInPool) rig.route(kUsersPool);
    rig.free(rig.allocate(60 * kGiB));
    rig.route(kUsersPool);
    EXPECT_NO_THROW(rig.allocate(70 * kGiB));
  }
}

TEST_P(Reported, APoolIsNotTakenForACapture) {
  Rig rig(GetParam());
  rig.route(kUsersPool);
  const Address recorded = rig.leavePending(kGiB, 1);
  rig.device.finishAll();
  EXPECT_EQ(rig.allocate(kGiB), recorded);
  EXPECT_EQ(rig.usage().streamWaits, 0);
}

struct CountingSource final : SegmentSource {
  explicit CountingSource(Device& device) : device(device) {}
  Address allocateSegment(size_t bytes) override { return *held.insert(device.allocateSegment(bytes)).first; }
  void freeSegment(Address segment) override {
    held.erase(segment);
    device.freeSegment(segment);
  }
  Device& device;
  std::set<Address> held;
};

TEST_P(Reported, APoolsMemoryReturnsToTheAllocatorThatMadeIt) {
  Rig rig(GetParam());
  const auto source = std::make_shared<CountingSource>(rig.device);
  rig.allocator.retainPool(kUsersPool, source);
  rig.route(kUsersPool);
  rig.allocate(100);
  rig.allocate(kGiB);
  rig.allocator.endRouting(kUsersPool);
  for (int user = 0; user < 2; user++) rig.allocator.releasePool(kUsersPool);
  EXPECT_EQ(source->held.size(), 2);
  EXPECT_EQ(rig.leaked(), 0);
  EXPECT_TRUE(source->held.empty());
}

// The calls of torch.compile(mode="reduce-overhead"): a warm-up, a capture, and a return to its state.
TEST_P(Reported, GraphTreesCanReturnToACheckpoint) {
  Rig rig(GetParam());
  rig.route(kUsersPool, 1);
  rig.free(rig.allocate(8 * kMiB, 1));
  rig.allocator.endRouting(kUsersPool);
  Address output = 0;
  rig.capture(kUsersPool, 1, [&] { output = rig.allocate(4 * kMiB, 1); });
  const std::vector<SavedBlock> saved = rig.allocator.checkpoint(kUsersPool);
  rig.free(output);
  Address later = 0;
  rig.capture(kUsersPool, 1, [&] { later = rig.allocate(8 * kMiB, 1); });
  EXPECT_EQ(rig.allocator.restore(kUsersPool, saved), std::vector{later});
  rig.allocator.verify();
  EXPECT_EQ(rig.allocator.free(output).size, 4 * kMiB);
  EXPECT_EQ(rig.allocator.stats().live(), 0);
}

TEST(ReportedOfAsync, AnIdlePoolIsTrimmedBeforeOutOfMemory) {
  Rig rig("async", kGiB);
  rig.leavePending(600 * kMiB, 1);
  EXPECT_NO_THROW(rig.allocate(700 * kMiB));
  EXPECT_EQ(rig.allocator.stats().tallies.retries, 1);
}

TEST(ReportedOfAsync, GraphMemoryCountsAsReserved) {
  Rig rig("async");
  rig.allocate(kMiB);
  rig.capture({1, 0}, 1, [&] { rig.free(rig.allocate(kGiB, 1)); });
  EXPECT_EQ(rig.allocator.stats().reserved(), kGiB + kMiB);
}

}  // namespace
}  // namespace shardwright::allocator
